{{- /* A service account with its roles. Takes a dict: root, component, the rules "cluster" and "namespace",
       "gating", the values that hold publish and taint, and "annotations" as text. */ -}}
{{- define "gpuvalidate.account" -}}
{{- $name := printf "%s-%s" (include "gpuvalidate.name" .root) .component }}
{{- $clusterName := printf "%s-%s" (include "gpuvalidate.clusterName" .root) .component }}
{{- $gating := .gating | default dict }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuvalidate.metadata" (list .root .component) | nindent 2 }}
  {{- with .annotations }}
  {{- . | nindent 2 }}
  {{- end }}
{{- with include "gpuvalidate.pullSecrets" .root }}
{{ . }}
{{- end }}
{{- $role := dict "root" .root "component" .component "account" $name "annotations" .annotations }}
{{- include "gpuvalidate.role" (merge (dict "name" $clusterName "rules" (print .cluster (include "gpuvalidate.rules.gating" $gating))) $role) }}
{{- if .namespace }}
{{- include "gpuvalidate.role" (merge (dict "name" $name "namespace" .root.Release.Namespace "rules" .namespace) $role) }}
{{- end }}
{{- if and $gating.taint (not $gating.publish) }}
{{- /* A node has no namespace, so its events belong in "default". Who publishes may create events anywhere. */}}
{{- include "gpuvalidate.role" (merge (dict "name" (print $clusterName "-events") "namespace" "default" "rules" (include "gpuvalidate.rules.events" .)) $role) }}
{{- end }}
{{- end }}

{{- /* A Role, or without a namespace a ClusterRole, and its binding. */ -}}
{{- define "gpuvalidate.role" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "gpuvalidate.roleMetadata" . | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "gpuvalidate.roleMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}

{{- define "gpuvalidate.roleMetadata" -}}
name: {{ .name }}
{{- with .namespace }}
namespace: {{ . | quote }}
{{- end }}
labels:
  {{- include "gpuvalidate.labels" (list .root .component) | nindent 2 }}
{{- with .annotations }}
{{ . }}
{{- end }}
{{- end }}

{{- define "gpuvalidate.rules.node" }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
{{- end }}

{{- define "gpuvalidate.rules.workloadPod" }}
{{- if .Values.workloadPod.enabled }}
- {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
- {apiGroups: [""], resources: [events], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, list, delete]}
{{- end }}
{{- end }}

{{- define "gpuvalidate.rules.fleet" }}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}

{{- define "gpuvalidate.rules.fleetJobs" }}
- {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
- {apiGroups: [""], resources: [pods, events], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{- if include "gpuvalidate.hasLoadTest" (list .Values.config list) }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "gpuvalidate.name" . }}-config], verbs: [get]}
{{- end }}
{{- end }}

{{- define "gpuvalidate.rules.gating" }}
{{- if .publish }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- /* A pod that holds a faulty GPU gets an event in its own namespace. */}}
- {apiGroups: [""], resources: [pods], verbs: [list]}
{{- include "gpuvalidate.rules.events" . }}
{{- end }}
{{- if .taint }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
{{- end }}
{{- if or .taint .dryRun }}
- {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
{{- end }}
{{- end }}

{{- define "gpuvalidate.rules.ungate" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list{{ if .onUninstall }}, patch{{ end }}]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}

{{- define "gpuvalidate.rules.events" }}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
