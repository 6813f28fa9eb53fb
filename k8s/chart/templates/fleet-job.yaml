{{- with .Values.fleet }}
{{- if .enabled }}
{{- $mode := .mode | default "hook" }}
apiVersion: batch/v1
kind: {{ ternary "CronJob" "Job" (eq $mode "cronjob") }}
metadata:
  name: {{ include "gpuvalidate.fleetName" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gpuvalidate.labels" (list $ "fleet") | nindent 4 }}
  {{- if eq $mode "hook" }}
  {{- include "gpuvalidate.hook" $ | nindent 2 }}
  {{- end }}
spec:
  {{- if eq $mode "cronjob" }}
  schedule: {{ required "fleet.mode=cronjob needs fleet.schedule" .schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    metadata:
      labels:
        {{- include "gpuvalidate.labels" (list $ "fleet") | nindent 8 }}
    spec:
      backoffLimit: 0
      template:
        {{- include "gpuvalidate.fleetPod" $ | nindent 8 }}
  {{- else }}
  backoffLimit: 0
  {{- /* A plain Job stays until the next upgrade: a GitOps tool would run it again if it vanished. */}}
  {{- if eq $mode "hook" }}
  ttlSecondsAfterFinished: 86400
  {{- end }}
  template:
    {{- include "gpuvalidate.fleetPod" $ | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
