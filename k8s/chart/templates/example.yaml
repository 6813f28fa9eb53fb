{{- with .Values.example }}
{{- if .enabled }}
{{- $resources := dict "limits" (dict .resource 1) }}
{{- if .deviceClass }}
{{- $resources = dict "claims" (list (dict "name" "gpu")) }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ .name }}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: {{ .deviceClass }}}
{{- end }}
{{- $recipe := dict "root" $ "resources" $resources "args" .args "image" .appImage "python" .python }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ .name }}
spec:
  restartPolicy: OnFailure
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- with include "gpuvalidate.pullSecrets" $ }}
  {{- . | nindent 2 }}
  {{- end }}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  {{- if .deviceClass }}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: {{ .name }}}
  {{- end }}
  {{- if .inAppImage }}
  volumes:
    - {name: gpuvalidate, emptyDir: {}}
  {{- end }}
  initContainers:
    {{- include (ternary "gpuvalidate.initContainersInAppImage" "gpuvalidate.initContainer" .inAppImage) $recipe | nindent 4 }}
  containers:
    - name: app
      image: {{ .appImage | quote }}
      command: {{ toJson .appCommand }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      securityContext:
        {{- include "gpuvalidate.restricted" $ | nindent 8 }}
        runAsUser: 65534
{{- end }}
{{- end }}
