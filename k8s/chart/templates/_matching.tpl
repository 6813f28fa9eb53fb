{{- /* Gives "true" if the cluster has nodes and the watch DaemonSet fits none. "helm template" sees no nodes. */ -}}
{{- define "gpuvalidate.watchesNoNode" -}}
{{- $nodes := (lookup "v1" "Node" "" "").items }}
{{- $found := false }}
{{- range $nodes }}
  {{- $found = or $found (include "gpuvalidate.fitsNode" (list $ $.Values.watch .)) }}
{{- end }}
{{- if and $nodes (not $found) }}true{{ end }}
{{- end }}

{{- /* Takes (list $ VALUES NODE), and gives "true" if the node has a GPU label and those of the nodeSelector. */ -}}
{{- define "gpuvalidate.fitsNode" -}}
{{- $labels := (last .).metadata.labels | default dict }}
{{- $gpuLabels := (first .).Values.gpuNodeLabels }}
{{- $fits := empty $gpuLabels }}
{{- range $gpuLabels }}
  {{- $fits = or $fits (eq (include "gpuvalidate.labelsMatch" (list $labels .)) "true") }}
{{- end }}
{{- range $key, $value := (index . 1).nodeSelector }}
  {{- $fits = and $fits (eq (get $labels $key) $value) }}
{{- end }}
{{- if $fits }}true{{ end }}
{{- end }}

{{- /* Takes (list VALUES NODE), and gives "true" if a pod of "gpuvalidate.nodePod" tolerates the node's taints. */ -}}
{{- define "gpuvalidate.toleratesNode" -}}
{{- $tolerations := (include "gpuvalidate.tolerations" (first .) | fromYaml).tolerations }}
{{- $all := true }}
{{- range $taint := (last .).spec.taints }}
  {{- $tolerated := eq $taint.effect "PreferNoSchedule" }}
  {{- range $tolerations }}
    {{- $key := has (get . "key") (list "" $taint.key) }}
    {{- $effect := has (get . "effect") (list "" $taint.effect) }}
    {{- $value := or (eq (get . "operator") "Exists") (eq (get . "value") (get $taint "value")) }}
    {{- $tolerated = or $tolerated (and $key $effect $value) }}
  {{- end }}
  {{- $all = and $all $tolerated }}
{{- end }}
{{- if or $all (not (first .).tolerations) }}true{{ end }}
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
