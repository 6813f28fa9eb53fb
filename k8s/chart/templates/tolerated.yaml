{{- /* A taint that NVIDIA's pods do not tolerate is never set. Refuse a gate that would close nothing. */ -}}
{{- $fleet := .Values.fleet }}
{{- $watch := .Values.watch }}
{{- $taints := list }}
{{- if or (and $watch.enabled $watch.taint) (and $fleet.enabled $fleet.taint (not $fleet.dryRun)) }}
  {{- $taints = append $taints "gpuvalidate.io/failed" }}
{{- end }}
{{- if and $watch.enabled $watch.hold }}
  {{- $taints = append $taints "gpuvalidate.io/pending" }}
{{- end }}
{{- if $taints }}
  {{- with include "gpuvalidate.missingInCluster" $taints }}
    {{- fail (print "tolerations are missing, so nothing was changed." .) }}
  {{- end }}
{{- end }}
