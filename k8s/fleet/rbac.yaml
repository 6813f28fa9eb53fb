# Made from k8s/chart by k8s/render.py. Change it in an overlay or a copy.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuvalidate-fleet
  namespace: "gpuvalidate"
  labels:
    app.kubernetes.io/name: gpuvalidate
    app.kubernetes.io/instance: "gpuvalidate"
    app.kubernetes.io/component: fleet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuvalidate-fleet
  labels:
    app.kubernetes.io/name: gpuvalidate
    app.kubernetes.io/instance: "gpuvalidate"
    app.kubernetes.io/component: fleet
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuvalidate-fleet
  labels:
    app.kubernetes.io/name: gpuvalidate
    app.kubernetes.io/instance: "gpuvalidate"
    app.kubernetes.io/component: fleet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuvalidate-fleet}
subjects:
  - {kind: ServiceAccount, name: gpuvalidate-fleet, namespace: "gpuvalidate"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuvalidate-fleet
  namespace: "gpuvalidate"
  labels:
    app.kubernetes.io/name: gpuvalidate
    app.kubernetes.io/instance: "gpuvalidate"
    app.kubernetes.io/component: fleet
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuvalidate-config], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuvalidate-fleet
  namespace: "gpuvalidate"
  labels:
    app.kubernetes.io/name: gpuvalidate
    app.kubernetes.io/instance: "gpuvalidate"
    app.kubernetes.io/component: fleet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuvalidate-fleet}
subjects:
  - {kind: ServiceAccount, name: gpuvalidate-fleet, namespace: "gpuvalidate"}
