{{- /* What the per-node Job and the watch DaemonSet share. They must start on a broken node, so they claim no GPU,
       ask for no injection, and by default tolerate every taint, cordons and our own included.
       The first two take (list $ VALUES). */ -}}

{{- define "gpuvalidate.nodePod" -}}
{{- $root := first . }}
{{- $values := last . -}}
enableServiceLinks: false
hostPID: true
{{- include "gpuvalidate.placement" $values }}
{{- if $values.tolerations }}
{{ include "gpuvalidate.tolerations" $values }}
{{- else }}
tolerations:
  - operator: Exists
{{- end }}
{{- with include "gpuvalidate.pullSecrets" $root }}
{{ . }}
{{- end }}
volumes:
  - name: host
    hostPath: {path: /, type: Directory}
  - name: config
    configMap: {name: {{ include "gpuvalidate.name" $root }}-config}
  {{- with $values.stateDir }}
  - name: state
    hostPath: {path: {{ . | quote }}, type: DirectoryOrCreate}
  {{- end }}
  {{- with $values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "gpuvalidate.nodeContainer" -}}
{{ include "gpuvalidate.container" (first .) }}
env:
  - name: NVIDIA_VISIBLE_DEVICES
    value: void
  - name: GPUVALIDATE_NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - name: GPUVALIDATE_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
securityContext:
  privileged: true  # to open the GPUs without claiming one
  readOnlyRootFilesystem: true
  runAsUser: 0
volumeMounts:
  # A driver container mounts its root later, and propagation lets us see it.
  - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
  - {name: config, mountPath: /etc/gpuvalidate, readOnly: true}
  {{- with (last .).stateDir }}
  - {name: state, mountPath: {{ . | quote }}}
  {{- end }}
  {{- with (last .).extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "gpuvalidate.nodeArgs" -}}
- --host-root=/host
- --config=/etc/gpuvalidate/config.yaml
{{- with include "gpuvalidate.workloadArgs" . | trim }}
{{ . }}
{{- end }}
{{- end }}

{{- define "gpuvalidate.workloadArgs" -}}
{{- if .Values.workloadPod.enabled }}
- --workload-image={{ include "gpuvalidate.image" . }}
{{- end }}
{{- with .Values.workloadPod.runtimeClass }}
- --runtime-class={{ . }}
{{- end }}
{{- end }}
