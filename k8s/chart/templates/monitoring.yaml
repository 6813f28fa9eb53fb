{{- with .Values.watch }}
{{- if and .enabled .podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpuvalidate.metadata" (list $ .podMonitor.labels "watch") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuvalidate.selectorLabels" (list $ "watch") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # So `up` names the node, also of a watcher that has never answered. The metrics keep their own label.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if and .enabled .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuvalidate.metadata" (list $ .prometheusRule.labels "watch") | nindent 2 }}
spec:
  {{- $text := $.Files.Get "files/alerts.yaml" | required "files/alerts.yaml is missing" }}
  {{- /* The rules know the watchers by this word, which a long release name cuts off. */}}
  {{- $name := include "gpuvalidate.name" $ }}
  {{- if not (contains "gpuvalidate" $name) }}
  {{- $text = replace ".*gpuvalidate.*" (printf ".*%s.*" $name) $text }}
  {{- end }}
  {{- $alerts := fromYaml $text }}
  {{- with .prometheusRule.runbookUrl }}
  {{- $page := splitList "#" . | first }}
  {{- range $alerts.groups }}
  {{- range .rules }}
  {{- with .annotations }}
  {{- $_ := set . "runbook_url" (replace "docs/how-to/runbook.md" $page .runbook_url) }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- $dashboard := .dashboard | default dict }}
{{- if and .enabled $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- /* An upgrade with --reuse-values may lack the default. */}}
  {{- $labels := $dashboard.labels | default (dict "grafana_dashboard" "1") }}
  {{- include "gpuvalidate.metadata" (list $ $labels "dashboard") | nindent 2 }}
  {{- with $dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  gpuvalidate.json: |
    {{- $.Files.Get "files/dashboard.json" | required "files/dashboard.json is missing" | trim | nindent 4 }}
{{- end }}
{{- end }}
