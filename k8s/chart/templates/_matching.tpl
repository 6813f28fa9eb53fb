{{- /* Gives "true" if the cluster has nodes and the watch DaemonSet fits none. "helm template" sees no nodes. */ -}}
{{- define "gpuvalidate.watchesNoNode" -}}
{{- $nodes := (lookup "v1" "Node" "" "").items }}
{{- $found := false }}
{{- range $nodes }}
  {{- $labels := .metadata.labels | default dict }}
  {{- $fits := empty $.Values.gpuNodeLabels }}
  {{- range $.Values.gpuNodeLabels }}
    {{- $fits = or $fits (eq (include "gpuvalidate.labelsMatch" (list $labels .)) "true") }}
  {{- end }}
  {{- range $key, $value := $.Values.watch.nodeSelector }}
    {{- $fits = and $fits (eq (get $labels $key) $value) }}
  {{- end }}
  {{- $found = or $found $fits }}
{{- end }}
{{- if and $nodes (not $found) }}true{{ end }}
{{- end }}

{{- /* Takes (list LABELS EXPRESSION). For Gt and Lt, it is enough that the label is there. */ -}}
{{- define "gpuvalidate.labelsMatch" -}}
{{- $expression := last . }}
{{- $matches := hasKey (first .) $expression.key }}
{{- if has $expression.operator (list "In" "NotIn") }}
  {{- $matches = and $matches (has (get (first .) $expression.key) (get $expression "values")) }}
{{- end }}
{{- ne $matches (has $expression.operator (list "NotIn" "DoesNotExist")) }}
{{- end }}
