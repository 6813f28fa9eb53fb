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
{{- end }}
{{- if and .enabled .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuvalidate.metadata" (list $ .prometheusRule.labels "watch") | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | required "files/alerts.yaml is missing" | trim | nindent 2 }}
{{- end }}
{{- end }}
