# Values for NVIDIA's GPU Operator chart, so that its pods still reach a node that gpuvalidate has closed.
# Read docs/start/kubernetes.md first: the operator rolls this change out like a driver upgrade.
# Helm replaces a list whole. So each list repeats the chart's defaults, and must repeat any entries of your own.

# The driver, the toolkit, the device plugin, the validators and the rest. Also the NVIDIADriver named "default".
daemonsets:
  tolerations:
    - &gpu {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - &failed {key: gpuvalidate.io/failed, operator: Exists, effect: NoSchedule}
    - &pending {key: gpuvalidate.io/pending, operator: Exists, effect: NoSchedule}

# The operator and its hooks, for a cluster in which every node is a closed GPU node.
operator:
  tolerations: &controller
    - &master {key: node-role.kubernetes.io/master, operator: Equal, value: "", effect: NoSchedule}
    - &control-plane {key: node-role.kubernetes.io/control-plane, operator: Equal, value: "", effect: NoSchedule}
    - *failed
    - *pending

# A new node gets no driver, and no watcher, before the worker has found its GPUs and the master has labelled it.
node-feature-discovery:
  worker:
    tolerations: [*master, *control-plane, *gpu, *failed, *pending]
  master:
    tolerations: *controller
  gc:
    tolerations: [*failed, *pending]
