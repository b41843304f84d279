{{- if and .Values.rbac.create (include "gpuwitness.remedies" .) }}
{{- /* Not the name in deploy/remedies.yaml: Helm refuses to take over what kubectl applied. */}}
{{- $name := printf "%s-remedy-rights" (include "gpuwitness.fullname" .) }}
{{- $acts := not .Values.remedy.dryRun }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
rules:
  # See whether a node that holds a slot of the budget is still under remedy.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  {{- if and $acts (include "gpuwitness.taints" .) }}
  # taint and taint-degraded: add and lift the agent's taints.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if and $acts (include "gpuwitness.evicts" .) }}
  # evict: unlike a delete, this is subject to PodDisruptionBudgets.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
{{ include "gpuwitness.subjects" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
rules:
  # One Lease for each node under remedy, and one for a turn at evicting a Job's pod.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list{{ if $acts }}, create, update, delete{{ end }}]
  # A budget such as 5% is a share of the nodes that have an agent.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
{{ include "gpuwitness.subjects" . }}
{{- end }}
