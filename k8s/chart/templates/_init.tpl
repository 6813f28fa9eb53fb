{{- /* The two init container recipes, for this chart's example and for a parent chart. Each takes a dict:
         root       this chart's context (in a parent chart: .Subcharts.gpuvalidate)
         resources  the application's GPU limit or claim
         args       more options (optional)
       and the second also:
         image      the application's image
         env        the application's variables, if it sets LD_LIBRARY_PATH or LD_PRELOAD (optional)
         python     the application's Python, such as python3, to have its frameworks compute (optional) */ -}}

{{- define "gpuvalidate.initContainer" -}}
- name: gpuvalidate
  {{- include "gpuvalidate.container" .root | nindent 2 }}
  {{- include "gpuvalidate.initCheck" . | nindent 2 }}
{{- end }}

{{- /* The pod needs the volume {name: gpuvalidate, emptyDir: {}}. */ -}}
{{- define "gpuvalidate.initContainersInAppImage" -}}
- name: gpuvalidate-copy
  {{- include "gpuvalidate.container" .root | nindent 2 }}
  command: [cp, -R, /opt/gpuvalidate/., /.gpuvalidate]
  securityContext:
    {{- include "gpuvalidate.restricted" . | nindent 4 }}
    runAsUser: 65534
  volumeMounts:
    - {name: gpuvalidate, mountPath: /.gpuvalidate}
- name: gpuvalidate
  image: {{ .image | quote }}  # the application's image; repeat its env too
  terminationMessagePolicy: FallbackToLogsOnError
  command: [/.gpuvalidate/bin/gpuvalidate]
  {{- with .env }}
  env:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- include "gpuvalidate.initCheck" (merge (dict "inAppImage" true) .) | nindent 2 }}
  volumeMounts:
    - {name: gpuvalidate, mountPath: /.gpuvalidate, readOnly: true}
{{- end }}

{{- define "gpuvalidate.initCheck" -}}
args:
  - --scope=container
  - --termination-log=/dev/termination-log
  {{- if and .inAppImage .python }}
  - {{ printf "--python=%s" .python | quote }}
  {{- else if .inAppImage }}
  # - --python=python3  # also have its PyTorch, JAX, TensorFlow or CuPy compute; that takes as long as their import
  {{- end }}
  {{- range .args }}
  - {{ . | quote }}
  {{- end }}
envFrom:  # GPUVALIDATE_* variables
  - configMapRef: {name: gpuvalidate-init, optional: true}
resources:  # the same as the application's, so that both get the same devices
  {{- toYaml .resources | nindent 2 }}
securityContext:
  {{- include "gpuvalidate.restricted" . | nindent 2 }}
  runAsUser: 65534
{{- end }}
