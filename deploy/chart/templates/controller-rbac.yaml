{{- if and .Values.rbac.create (.Values.controller).enabled }}
{{- $repairs := include "gpuwitness.repairs" . }}
{{ include "gpuwitness.controllerRole" (dict "root" .) }}
rules:
  # Keep the incidents within bounds, and note in each when its node is gone.
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents]
    verbs: [get, list, watch, delete]
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  {{- if (.Values.repair).enabled }}
  # Tell of each step of a repair.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # See whether one GPU can be isolated alone.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, devicetaintrules]
    verbs: [list]
  {{- end }}
  {{- if $repairs }}
  # Isolate it, or else its node, and ask a node repairer for a reboot or a replacement.
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  # Remove an operator's order once it has been obeyed.
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents]
    verbs: [patch]
  {{- end }}
---
{{ include "gpuwitness.controllerRole" (dict "root" . "isLocal" true) }}
rules:
  # Elect a leader. RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuwitness-controller]
    verbs: [get, update]
  {{- if $repairs }}
  # The fleet's budget.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, update, delete]
  {{- if include "gpuwitness.repairJobs" . }}
  # Whoever may create a Job here can be root on any node.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, delete]
  {{- end }}
  {{- end }}
{{- end }}
