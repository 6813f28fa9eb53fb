{{- define "gpuvalidate.name" -}}
{{- ternary .Release.Name (printf "%s-gpuvalidate" .Release.Name) (contains "gpuvalidate" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- /* Names of cluster-wide objects carry the namespace, so that releases in two namespaces do not collide. */ -}}
{{- define "gpuvalidate.clusterName" -}}
{{- $name := include "gpuvalidate.name" . -}}
{{- ternary $name (printf "%s-%s" .Release.Namespace $name) (eq $name .Release.Namespace) -}}
{{- end }}

{{- define "gpuvalidate.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
{{- end }}

{{- /* Takes (list $ COMPONENT). A selector cannot change, so it has none of the site's labels. */ -}}
{{- define "gpuvalidate.selectorLabels" -}}
app.kubernetes.io/name: gpuvalidate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- /* Takes (list $ COMPONENT), or (list $ MORE-LABELS COMPONENT). */ -}}
{{- define "gpuvalidate.labels" -}}
{{ include "gpuvalidate.selectorLabels" . }}
{{- $labels := deepCopy ((first .).Values.commonLabels | default dict) }}
{{- if eq (len .) 3 }}
{{- $labels = mergeOverwrite $labels (index . 1 | default dict) }}
{{- end }}
{{- with omit $labels "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- /* Takes the same as "gpuvalidate.labels". */ -}}
{{- define "gpuvalidate.metadata" -}}
name: {{ include "gpuvalidate.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpuvalidate.labels" . | nindent 2 }}
{{- end }}

{{- define "gpuvalidate.hook" -}}
annotations:
  helm.sh/hook: post-install,post-upgrade
  helm.sh/hook-delete-policy: before-hook-creation
{{- end }}

{{- define "gpuvalidate.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "gpuvalidate.container" -}}
image: {{ include "gpuvalidate.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- /* What restricted Pod Security asks of a container, and a read-only root. */ -}}
{{- define "gpuvalidate.restricted" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "gpuvalidate.onGpuNodes" -}}
{{- with .Values.gpuNodeLabels -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- range . }}
        - matchExpressions: [{{ toJson . }}]
        {{- end }}
{{- end }}
{{- end }}

{{- /* Takes (list FLAG VALUE), and gives that argument if the value is set. Here 0 is a value. */ -}}
{{- define "gpuvalidate.option" -}}
{{- if not (has (toString (last .)) (list "" "<nil>")) }}
- {{ printf "--%s=%v" (first .) (last .) | quote }}
{{- end }}
{{- end }}

{{- /* Takes the values of "fleet" or "watch". */ -}}
{{- define "gpuvalidate.gatingArgs" -}}
{{- if .publish }}
- --publish
{{- end }}
{{- if .taint }}
- --taint
{{- end }}
{{- include "gpuvalidate.option" (list "max-tainted" .maxTainted) }}
{{- with .taintOn }}
- {{ printf "--taint-on=%s" (join "," .) | quote }}
{{- end }}
{{- include "gpuvalidate.option" (list "taint-grace" .taintGrace) }}
{{- if .requestRepairs }}
{{- if not (and .publish .taint) }}
{{- fail "requestRepairs needs publish=true and taint=true beside it" }}
{{- end }}
- --request-repairs
{{- end }}
{{- if .strict }}
- --strict
{{- end }}
{{- end }}
