{{- with .Values.nodeJob }}
{{- if .enabled }}
{{- $hasLoadTest := include "gpuvalidate.hasLoadTest" (list $.Values.config .args) }}
{{- $nodeName := .nodeName }}
{{- if and $hasLoadTest (not $nodeName) }}
{{- $nodeName = include "gpuvalidate.anyNodeForJob" $ }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpuvalidate.metadata" (list $ "node") | nindent 2 }}
  {{- include "gpuvalidate.hook" $ | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int .activeDeadlineSeconds }}
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      {{- include "gpuvalidate.podMetadata" (list $ . "node") | nindent 6 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "gpuvalidate.name" $ }}-node
      {{- if $nodeName }}
      nodeName: {{ $nodeName | quote }}
      {{- if $hasLoadTest }}
      {{- include "gpuvalidate.againstNewPods" $ | nindent 6 }}
      {{- end }}
      {{- else }}
      {{- include "gpuvalidate.onGpuNodes" $ | nindent 6 }}
      {{- end }}
      {{- include "gpuvalidate.nodePod" (list $ .) | nindent 6 }}
      containers:
        - name: gpuvalidate
          args:
            {{- include "gpuvalidate.nodeArgs" $ | nindent 12 }}
            - --termination-log=/dev/termination-log
            {{- range .args }}
            - {{ . | quote }}
            {{- end }}
          {{- include "gpuvalidate.nodeContainer" (list $ .) | nindent 10 }}
          resources:
            {{- toYaml .resources | nindent 12 }}
{{- end }}
{{- end }}
