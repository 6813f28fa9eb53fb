{{- /* RBAC cannot limit an account to one Node, or to a part of it. This policy does both for the watchers. */ -}}
{{- $apis := .Capabilities.APIVersions }}
{{- $served := $apis.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- if not ($apis.Has "v1/Node") }}
  {{- /* "helm template" knows no kinds, only the version that it is told. */}}
  {{- $served = or $served (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $watch := .Values.watch }}
{{- /* An upgrade that reuses older values lacks "confine", and gets the default too. */}}
{{- if and $served $watch.enabled (or $watch.publish $watch.taint) (ne (toString $watch.confine) "false") }}
{{- $metadata := dict "root" $ "component" "watch" "name" (print (include "gpuvalidate.clusterName" $) "-watch") }}
{{- $onlyOurs := "a watcher may change only gpuvalidate's own marks on a node (the chart's value watch.confine)" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpuvalidate.roleMetadata" $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-a-watcher
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpuvalidate.name" $ }}-watch"
  variables:
    - name: tokenNodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - name: tokenPods
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/pod-name"].orValue([])
  validations:
    # Before Kubernetes 1.32, a cluster may leave the node's name out of its pods' tokens. It keeps its gate.
    - expression: |-
        object.metadata.name in variables.tokenNodes || (size(variables.tokenNodes) == 0 && size(variables.tokenPods) > 0)
      reason: Forbidden
      message: a watcher may change only the node that its pod runs on (the chart's value watch.confine), so use your own credentials for another
    {{- /* Each map of the Node, and its keys that are ours or have a rule of their own here. */}}
    {{- range $path, $free := dict
          "metadata" `k in ["labels", "annotations", "managedFields"]`
          "metadata.?labels" `k.startsWith("gpuvalidate.io/")`
          "metadata.?annotations" `k.startsWith("gpuvalidate.io/")`
          "spec" `k == "taints"`
          "status" `k == "conditions"` }}
    {{- $old := printf "dyn(oldObject).?%s.orValue({})" $path }}
    {{- $new := printf "dyn(object).?%s.orValue({})" $path }}
    - expression: |-
        [{{ $old }}, {{ $new }}].all(side, side.all(k,
          {{ $free }} || {{ $old }}[?k] == {{ $new }}[?k]))
      reason: Forbidden
      message: {{ $onlyOurs }}
    {{- end }}
    {{- /* Each list that we write to, and its items that are ours. A taint that evicts is never ours. */}}
    {{- range $path, $ours := dict
          "spec.?taints" `item.key.startsWith("gpuvalidate.io/") && item.effect == "NoSchedule"`
          "status.?conditions" `item.type in ["GPUValidated", "GPURebootNeeded", "GPUServiceNeeded"]` }}
    {{- $old := printf "dyn(oldObject).?%s.orValue([])" $path }}
    {{- $new := printf "dyn(object).?%s.orValue([])" $path }}
    - expression: |-
        [{{ $old }}, {{ $new }}].all(side, side.all(item,
          ({{ $ours }})
          || (item in {{ $old }} && item in {{ $new }})))
      reason: Forbidden
      message: {{ $onlyOurs }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpuvalidate.roleMetadata" $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]
{{- end }}
