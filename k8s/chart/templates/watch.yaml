{{- with .Values.watch }}
{{- if .enabled }}
{{- if and .hold (not .taint) }}
{{- fail "watch.hold needs watch.taint=true" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuvalidate.metadata" (list $ "watch") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuvalidate.selectorLabels" (list $ "watch") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        {{- include "gpuvalidate.labels" (list $ "watch") | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml $.Values.config | sha256sum }}
        {{- with .podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "gpuvalidate.name" $ }}-watch
      {{- include "gpuvalidate.onGpuNodes" $ | nindent 6 }}
      {{- include "gpuvalidate.nodePod" (list $ .) | nindent 6 }}
      containers:
        - name: gpuvalidate
          args:
            - watch
            - --listen=:{{ .port }}
            {{- include "gpuvalidate.nodeArgs" $ | nindent 12 }}
            {{- with .stateDir }}
            - {{ printf "--state-dir=%s" . | quote }}
            {{- end }}
            {{- with .interval }}
            - --interval={{ . }}
            {{- end }}
            {{- if .workload }}
            - --workload
            {{- end }}
            {{- with include "gpuvalidate.gatingArgs" . }}
            {{- trim . | nindent 12 }}
            {{- end }}
            {{- if .hold }}
            - --hold
            {{- end }}
            {{- with include "gpuvalidate.option" (list "hold-timeout" .holdTimeout) }}
            {{- trim . | nindent 12 }}
            {{- end }}
            {{- range .args }}
            - {{ . | quote }}
            {{- end }}
          {{- include "gpuvalidate.nodeContainer" (list $ .) | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ .port }}}
          # /healthz tells of the watcher, not of the node: a broken node keeps its pod and its metrics.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 5
          resources:
            {{- toYaml .resources | nindent 12 }}
{{- end }}
{{- end }}
