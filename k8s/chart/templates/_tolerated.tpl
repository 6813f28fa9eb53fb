{{- /* The rule of gpuvalidate/gate/kubernetes/taints.py, so that an install says what a first failure would. */ -}}

{{- /* Takes (list TAINTS DAEMONSETS). Gives a paragraph for each taint that a needed DaemonSet does not tolerate. */ -}}
{{- define "gpuvalidate.missingTolerations" -}}
{{- $table := include "gpuvalidate.needed" . | fromYamlArray }}
{{- range $key := first . }}
  {{- $blocked := dict }}
  {{- range last $ }}
    {{- $place := include "gpuvalidate.placeToTolerate" (list $table $key .) }}
    {{- if and $place (not (include "gpuvalidate.toleratesOurs" (list $key .))) }}
      {{- $name := printf "%s/%s" .metadata.namespace .metadata.name }}
      {{- $_ := set $blocked $place (append (get $blocked $place | default list) $name) }}
    {{- end }}
  {{- end }}
  {{- if $blocked }}

The taint {{ $key }} would keep DaemonSets off the node that needs them.
Give them the toleration {key: {{ $key }}, operator: Exists, effect: NoSchedule}.
    {{- range $place, $names := $blocked }}
  For {{ join ", " $names }}, add it to {{ $place }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* Takes (list TABLE TAINT DAEMONSET). Gives nothing if a node with that taint can do without the DaemonSet. */ -}}
{{- define "gpuvalidate.placeToTolerate" -}}
{{- $metadata := (last .).metadata }}
{{- $text := printf "name=%s app=%s " $metadata.name (get ($metadata.labels | default dict) "app.kubernetes.io/name") }}
{{- range $metadata.ownerReferences }}
  {{- $text = printf "%sowner=%s/%s " $text .kind .name }}
{{- end }}
{{- $needed := dict }}
{{- range first . }}
  {{- if and (not $needed) (regexMatch .pattern $text) }}
    {{- $needed = . }}
  {{- end }}
{{- end }}
{{- if has (index . 1) ($needed.taints | default list) }}{{ $needed.place }}{{ end }}
{{- end }}

{{- /* Takes (list TAINT DAEMONSET). A startup taint may have any value, so only Exists is sure to match a hold. */ -}}
{{- define "gpuvalidate.toleratesOurs" -}}
{{- $key := first . }}
{{- range (last .).spec.template.spec.tolerations }}
  {{- $matches := and (eq (get . "key") $key) (not .value) (ne $key "gpuvalidate.io/pending") }}
  {{- if eq (get . "operator") "Exists" }}
    {{- $matches = has (get . "key") (list "" $key) }}
  {{- end }}
  {{- if and $matches (has (get . "effect") (list "" "NoSchedule")) }}true{{ end }}
{{- end }}
{{- end }}

{{- /* Takes a list of taints, and says what this cluster lacks for them. "helm template" sees no DaemonSets. */ -}}
{{- define "gpuvalidate.missingInCluster" -}}
{{- with include "gpuvalidate.missingTolerations" (list . (lookup "apps/v1" "DaemonSet" "" "").items) }}
{{- . }}

For the GPU Operator, k8s/gpu-operator-values.yaml has these values. Read docs/start/kubernetes.md before you apply it.
{{- end }}
{{- end }}
