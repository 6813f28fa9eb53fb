{{- /* Takes (list CONFIG ARGUMENTS), and gives "true" if a run with these has a load test. */ -}}
{{- define "gpuvalidate.hasLoadTest" -}}
{{- $duration := "" }}
{{- range $key, $value := first . }}
  {{- if regexMatch "(?i)^-*load[-_]test$" $key }}
    {{- $duration = toString $value }}
  {{- end }}
{{- end }}
{{- range regexFindAll "--load-test[= ][^ ]+" (join " " (last .)) -1 }}
  {{- $duration = . }}
{{- end }}
{{- if regexMatch "[1-9]" $duration }}true{{ end }}
{{- end }}

{{- /* The rule of gpuvalidate/kube/exclusion.py. Only for a pod with a nodeName: the scheduler would apply it to
       that pod too, and find no node that is empty. */ -}}
{{- define "gpuvalidate.againstNewPods" -}}
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        namespaceSelector: {}
        labelSelector:
          matchExpressions:
            - {key: gpuvalidate.io/beside-load-test, operator: DoesNotExist}
            - {key: pod-template-generation, operator: DoesNotExist}
{{- end }}

{{- /* Gives the name of a Ready node that the node Job fits, if there is one. "helm template" sees no nodes. */ -}}
{{- define "gpuvalidate.anyNodeForJob" -}}
{{- $job := .Values.nodeJob }}
{{- $name := "" }}
{{- range (lookup "v1" "Node" "" "").items }}
  {{- $fits := and (include "gpuvalidate.fitsNode" (list $ $job .)) (include "gpuvalidate.toleratesNode" (list $job .)) }}
  {{- range .status.conditions }}
    {{- $fits = and $fits (or (ne .type "Ready") (eq .status "True")) }}
  {{- end }}
  {{- if and $fits (not $name) }}
    {{- $name = .metadata.name }}
  {{- end }}
{{- end }}
{{- $name }}
{{- end }}
