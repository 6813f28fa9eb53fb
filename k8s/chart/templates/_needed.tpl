{{- /* Made from gpuvalidate/gate/kubernetes/needed.py by k8s/render.py. */ -}}
{{- define "gpuvalidate.needed" -}}
- {"pattern": "owner=(ClusterPolicy/|GPUCluster/|NVIDIADriver/default )", "taints": ["gpuvalidate.io/failed", "gpuvalidate.io/pending"], "place": "the GPU Operator's value daemonsets.tolerations"}
- {"pattern": "owner=NVIDIADriver/", "taints": ["gpuvalidate.io/failed", "gpuvalidate.io/pending"], "place": "spec.tolerations of the NVIDIADriver"}
- {"pattern": "name=\\S*topology-updater ", "taints": [], "place": ""}
- {"pattern": "(name|app)=\\S*(node-feature-discovery|nfd-worker)", "taints": ["gpuvalidate.io/pending"], "place": "Node Feature Discovery's value worker.tolerations, which in the GPU Operator's chart is node-feature-discovery.worker.tolerations and in the device plugin's nfd.worker.tolerations"}
- {"pattern": "(name|app)=\\S*mofed", "taints": ["gpuvalidate.io/pending"], "place": "spec.tolerations of the Network Operator's NicClusterPolicy"}
- {"pattern": "name=\\S*nvidia\\S*-kubelet-plugin ", "taints": ["gpuvalidate.io/failed", "gpuvalidate.io/pending"], "place": "the DRA driver's value kubeletPlugin.tolerations"}
- {"pattern": "name=\\S*(nvidia|gpu-feature-discovery|dcgm)", "taints": ["gpuvalidate.io/failed", "gpuvalidate.io/pending"], "place": "the tolerations in the DaemonSet's chart or manifest"}
- {"pattern": "(name|app)=\\S*gpuvalidate", "taints": ["gpuvalidate.io/pending"], "place": "the tolerations in the DaemonSet's chart or manifest"}
{{- end }}
