{{- if .Values.rbac.create }}
{{- $name := include "gpuwitness.fullname" . }}
# RBAC cannot say "this node only". The admission policies do, for writes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
rules:
  # The kubelet names a GPU's holder; its UID and start times are in the Pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # An Event shows in `kubectl describe node` only with the Node's UID.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # A namespace asks for protection with the label gpuwitness.io/on-fault.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Keep GPUProblem and the agent's other conditions true to the facts.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Mark a victim with gpuwitness.io/GPUFault, so that its Job can retry for free.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- if include "gpuwitness.isConfined" . }}
  # End a Job's pod by its deadline, so that it fails even if it exits 0. This right
  # could also change any pod's image, so it comes only with the policy own-job-pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
  # Report a fault, and raise the count when it repeats.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # Find the Deployment that owns a pod, to put the Event there too.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  # Only a DRA claim says which of its GPUs a container got, and which it merely monitors.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # Keep a record of each fault that outlives the node.
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents]
    verbs: [get, list, create, patch]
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
{{- with (include "gpuwitness.preset" . | fromYaml).securityContextConstraints }}
---
# OpenShift admits a pod with the host's network, processes and files only so.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-scc
  namespace: {{ include "gpuwitness.namespace" $ | quote }}
  labels:
    {{- include "gpuwitness.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:{{ . }}
{{ include "gpuwitness.subjects" $ }}
{{- end }}
{{- end }}
