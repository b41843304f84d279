# What the agent needs for --remedy, on top of gpuwitness.yaml. Applying this
# turns nothing on: docs/remedies.md says how. Leave out the rule of a remedy
# that you do not use.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwitness-remedies
rules:
  # See whether a node that holds a slot of the budget is still under remedy.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # taint: add and lift gpuwitness.io/gpu-failed.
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
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwitness-remedies
subjects:
  - kind: ServiceAccount
    name: gpuwitness
    namespace: gpuwitness
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwitness-remedies
  namespace: gpuwitness
rules:
  # The fleet's budget: one Lease for each node under remedy.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuwitness-remedies
  namespace: gpuwitness
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuwitness-remedies
subjects:
  - kind: ServiceAccount
    name: gpuwitness
    namespace: gpuwitness
