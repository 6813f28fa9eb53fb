{{- /* The values that every workload takes. Each template takes that workload's values, unless it says otherwise. */ -}}

{{- /* Takes (list $ VALUES COMPONENT). */ -}}
{{- define "gpuvalidate.podMetadata" -}}
labels:
  {{- include "gpuvalidate.labels" (list (first .) (last .)) | nindent 2 }}
{{- with (index . 1).podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpuvalidate.placement" -}}
{{- with .priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with .nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- /* Whatever lifts our taints must still find a node when every node has them. */ -}}
{{- define "gpuvalidate.tolerations" -}}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - {key: gpuvalidate.io/failed, operator: Exists, effect: NoSchedule}
  - {key: gpuvalidate.io/pending, operator: Exists, effect: NoSchedule}
  {{- with .tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
