# The rights that --remedy needs, on top of gpuwitness.yaml. They turn nothing on: see docs/operate.md.
# Rendered from the chart by render.sh, so change the chart instead.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwitness-remedies
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
rules:
  # See whether a node that holds a slot of the budget is still under remedy.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # taint and taint-degraded: add and lift the agent's taints.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # evict: unlike a delete, this is subject to PodDisruptionBudgets.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwitness-remedies
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwitness-remedies
subjects:
  - kind: ServiceAccount
    name: "gpuwitness"
    namespace: "gpuwitness"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwitness-remedies
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
rules:
  # One Lease for each node under remedy, and one for a turn at evicting a Job's pod.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, update, delete]
  # A budget such as 5% is a share of the nodes that have an agent.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuwitness-remedies
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuwitness-remedies
subjects:
  - kind: ServiceAccount
    name: "gpuwitness"
    namespace: "gpuwitness"
