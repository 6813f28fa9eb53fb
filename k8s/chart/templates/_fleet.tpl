{{- /* The pod of the fleet's run, be that a hook, a Job or a CronJob. */ -}}
{{- define "gpuvalidate.fleetPod" -}}
{{- with .Values.fleet -}}
metadata:
  {{- include "gpuvalidate.podMetadata" (list $ . "fleet") | nindent 2 }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "gpuvalidate.name" $ }}-fleet
  enableServiceLinks: false
  {{- with include "gpuvalidate.pullSecrets" $ }}
  {{- . | nindent 2 }}
  {{- end }}
  {{- with include "gpuvalidate.placement" . }}
  {{- trim . | nindent 2 }}
  {{- end }}
  {{- include "gpuvalidate.tolerations" . | nindent 2 }}
  # A driver upgrade drains GPU nodes, so prefer any other.
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions: [{key: nvidia.com/gpu.present, operator: DoesNotExist}]
  {{- $volumes := .extraVolumes | default list }}
  {{- $mounts := .extraVolumeMounts | default list }}
  {{- with .reportsVolume }}
  {{- $volumes = append $volumes (merge (dict "name" "reports") .) }}
  {{- $mounts = append $mounts (dict "name" "reports" "mountPath" "/reports") }}
  securityContext: {fsGroup: 65534, fsGroupChangePolicy: OnRootMismatch}
  {{- end }}
  {{- with $volumes }}
  volumes:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: gpuvalidate
      {{- include "gpuvalidate.container" $ | nindent 6 }}
      env:
        - name: GPUVALIDATE_IMAGE
          value: {{ include "gpuvalidate.image" $ | quote }}
        - name: GPUVALIDATE_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        {{- if .reportsVolume }}
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        {{- end }}
      args:
        {{- include "gpuvalidate.fleetArgs" $ | nindent 8 }}
      securityContext:
        {{- include "gpuvalidate.restricted" $ | nindent 8 }}
        runAsUser: 65534
      resources:
        {{- toYaml .resources | nindent 8 }}
      {{- with $mounts }}
      volumeMounts:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}

{{- define "gpuvalidate.fleetArgs" -}}
{{- with .Values.fleet -}}
- cluster
- --service-account={{ include "gpuvalidate.name" $ }}-node
- --config-map={{ include "gpuvalidate.name" $ }}-config
- --termination-log=/dev/termination-log
{{- if .reportsVolume }}
- --json=/reports/$(POD_NAME).json
- --html=/reports/$(POD_NAME).html
- --junit-xml=/reports/$(POD_NAME).xml
{{- end }}
{{- $options := dict "selector" .selector "nodes" (join "," .nodes) "leave-out" (join "," .leaveOut) }}
{{- $options = merge $options (dict "parallel" .parallel "wait" .wait "max-failed" .maxFailed) }}
{{- $options = merge $options (dict "expect-driver" .expectDriver "expect-nodes" .expectNodes) }}
{{- range $flag, $value := $options }}
{{- if $value }}
- {{ printf "--%s=%v" $flag $value | quote }}
{{- end }}
{{- end }}
{{- include "gpuvalidate.option" (list "tolerate" .tolerate) }}
{{- if $.Values.watch.enabled }}
{{- include "gpuvalidate.option" (list "state-dir" $.Values.watch.stateDir) }}
{{- end }}
{{- if .dryRun }}
- --dry-run
{{- end }}
{{- include "gpuvalidate.gatingArgs" . }}
{{- range .args }}
- {{ . | quote }}
{{- end }}
{{- with concat (include "gpuvalidate.workloadArgs" $ | fromYamlArray) .nodeArgs }}
- "--"
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gpuvalidate.fleetName" -}}
{{- $name := include "gpuvalidate.name" . }}
{{- $mode := .Values.fleet.mode | default "hook" }}
{{- if eq $mode "job" }}
{{- /* A Job cannot change, so each revision gets a new one. "helm template" has only revision 1, hence the rest. */}}
{{- $name }}-fleet-{{ list .Release.Revision .Values.config (include "gpuvalidate.fleetPod" .) | toJson | sha256sum | trunc 6 }}
{{- else if eq $mode "cronjob" }}
{{- /* Kubernetes allows a CronJob 52 characters. */}}
{{- $name | trunc 46 | trimSuffix "-" }}-fleet
{{- else }}
{{- $name }}-fleet
{{- end }}
{{- end }}
