image:
  # No image is published: build the Dockerfile and push it to your registry.
  repository: gpuvalidate
  tag: ""  # default: the chart's appVersion
  digest: ""  # sha256:...; it replaces the tag
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# Labels for every object and pod that the chart makes. They are in no selector, so you can change them.
commonLabels: {}

# The config file of every run on a node. Keys are the names of the flags, as in {expect-gpus: 8, skip: [devchar]}.
# With load-test, a node takes no new pods while it is tested. docs/how-to/load-test.md has the limits.
config: {}

# Let each run on a node start a pod that requests a GPU. It adds the right to create pods in this namespace.
# The pod uses the namespace's default account: give that any pull secret.
workloadPod:
  enabled: false
  runtimeClass: ""

# A node with any one of these labels gets a watch pod, and may get a nodeJob that names no node.
gpuNodeLabels:
  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
  - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
  - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
  - {key: cloud.google.com/gke-accelerator, operator: Exists}
  - {key: k8s.amazonaws.com/accelerator, operator: Exists}
  - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
  - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  - {key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  - {key: nvidia.com/gpu.product, operator: Exists}

# Validate every GPU node.
fleet:
  enabled: true
  # hook:    after each install and upgrade of this release, which fails if a node fails
  # job:     at the same times, but the release does not wait for it
  # cronjob: on the schedule
  # With job, Argo CD shows a failed Job as degraded, Flux waits for it unless you set disableWaitForJobs, and Helm 4
  # needs --wait=legacy.
  mode: hook
  schedule: "0 3 * * *"
  selector: ""
  nodes: []
  leaveOut: []  # cordoned, not-ready
  parallel: null
  maxFailed: null  # stop once this many nodes have failed
  tolerate: ""  # the run passes although this number or share of the nodes does not, as in 2%
  dryRun: false  # say which nodes the run would close or reopen, and mark none
  strict: false  # warnings and outliers fail
  expectDriver: ""  # quoted, as "550.90" is not the number 550.9
  expectNodes: null
  wait: ""
  publish: false  # node condition and event
  taint: false
  maxTainted: ""  # a number or a share of the GPU nodes; default 10%
  taintOn: []  # codes, validators or patterns, as in [cuda, "health.*"]; default: nearly all
  taintGrace: ""  # a cause that can heal taints only after this long; default 5m
  requestRepairs: false  # with publish and taint: set the conditions that ask a repair engine for a reboot or service
  # Where each run writes its JSON, HTML and JUnit reports, as in {persistentVolumeClaim: {claimName: reports}}.
  # They are POD-NAME.json, .html and .xml, written as user 65534. Nothing deletes them.
  reportsVolume: {}
  args: []      # more options for `gpuvalidate cluster`
  nodeArgs: []  # options for the run on each node
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # besides nvidia.com/gpu and our own taints
  priorityClassName: ""
  extraVolumes: []
  extraVolumeMounts: []

# Validate one node after each install and upgrade of this release.
nodeJob:
  enabled: false
  nodeName: ""  # empty: any one GPU node
  args: []
  activeDeadlineSeconds: 1800
  # No memory limit: a CUDA context costs host memory for each GPU, and an OOM kill would leave no report.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # empty: every taint. Otherwise these, nvidia.com/gpu and our own
  priorityClassName: ""
  extraVolumes: []
  extraVolumeMounts: []

# Keep validating every GPU node, and serve metrics.
watch:
  enabled: false
  interval: ""
  port: 9405
  workload: false  # also run the checks that take a CUDA context or start a pod
  publish: false
  taint: false
  maxTainted: ""  # a number or a share of the GPU nodes; default 10%
  taintOn: []  # codes, validators or patterns, as in [cuda, "health.*"]; default: nearly all
  taintGrace: ""  # a cause that can heal taints only after this long; default 5m
  hold: false  # with taint: keep new pods off a node that joins, reboots or is upgraded, until a kernel has passed
  holdTimeout: ""  # a node that is held for longer counts as failed; default 30m
  requestRepairs: false  # with publish and taint: set the conditions that ask a repair engine for a reboot or service
  confine: true  # where the cluster has admission policies, a watcher may change only our marks on its own Node
  strict: false  # warnings fail
  stateDir: /var/lib/gpuvalidate  # on the node, for its history; empty: keep none
  args: []
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # empty: every taint. Otherwise these, nvidia.com/gpu and our own
  priorityClassName: ""
  extraVolumes: []
  extraVolumeMounts: []
  # These two need the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    runbookUrl: ""  # where your readers find docs/how-to/runbook.md. Each alert links to its section
  # A ConfigMap with a Grafana dashboard. Grafana's sidecar finds it by its labels.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}

# The uninstall hook. If the release publishes, it removes the condition wherever that is True.
ungate:
  onUninstall: false  # remove all our taints, labels, annotations and conditions. Broken nodes then take pods again
  selector: ""  # default: every node
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # besides nvidia.com/gpu and our own taints
  priorityClassName: ""
  extraVolumes: []
  extraVolumeMounts: []

# A sample application pod behind the init container. The files in k8s/init-container are made from it.
example:
  enabled: false
  name: gpu-app
  appImage: nvidia/cuda:12.4.1-base-ubuntu22.04
  appCommand: [nvidia-smi, -L]
  inAppImage: false  # run the bundle in the application's own image
  python: ""  # with inAppImage: such as python3, to have its frameworks compute too
  resource: nvidia.com/gpu
  deviceClass: ""  # set: claim the GPU through DRA instead
  args: []
