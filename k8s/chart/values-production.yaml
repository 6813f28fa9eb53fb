# The recommended set-up: docs/start/kubernetes.md. The GPU Operator needs ../gpu-operator-values.yaml with it.
# Put your own values, such as the image, in a second file.

# Check every GPU node after each install and upgrade.
fleet:
  publish: true
  taint: true
  tolerate: 5%  # a few broken nodes are closed, and do not fail the release

# Then keep checking.
watch:
  enabled: true
  publish: true   # show the verdict on the Node
  taint: true     # close a broken node to new pods
  hold: true      # close a node that reboots or is upgraded, until a kernel has passed on it
  workload: true  # run that kernel on idle GPUs in every run
  dashboard:
    enabled: true

# Without the watchers, nothing would reopen a node.
ungate:
  onUninstall: true
