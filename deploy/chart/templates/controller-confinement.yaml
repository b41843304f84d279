{{- if and (include "gpuwitness.isConfined" .) (include "gpuwitness.repairs" .) }}
{{- $controller := dict "root" . "isController" true }}
# These policies narrow what RBAC grants the controller for repairs. They grant nothing.
{{ include "gpuwitness.confinement" (merge (dict "name" "repair-nodes" "resources" "nodes, nodes/status" "operations" "UPDATE") $controller) }}
    - name: conditions
      expression: '["GPURebootRequired", "GPUReplacementRequired"]'
    - name: taints
      expression: '["gpuwitness.io/gpu-failed", "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-gpu-failed"]'
  validations:
    - expression: >-
        {{- include "gpuwitness.unchanged" (list "metadata" "managedFields" "resourceVersion" "generation" "labels") | nindent 8 }} &&
        {{- include "gpuwitness.unchanged" (list "spec" "taints") | nindent 8 }} &&
        {{- include "gpuwitness.unchanged" (list "status" "conditions") | nindent 8 }}
      message: the controller may change only a node's labels, taints and conditions
      reason: Forbidden
    - expression: >-
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
          key == "gpuwitness.io/repair" || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
      message: the controller may change no label but gpuwitness.io/repair
      reason: Forbidden
    - expression: >-
        object.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints) || t.effect != "NoSchedule") ==
        oldObject.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints) || t.effect != "NoSchedule")
      message: the controller may change no taint but that of a failed GPU, with the effect NoSchedule
      reason: Forbidden
    - expression: >-
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions))
      messageExpression: '"the controller may change no condition but " + variables.conditions.join(", ")'
      reason: Forbidden
---
{{ include "gpuwitness.confinement" (merge (dict "name" "repair-rules" "group" "resource.k8s.io" "version" "*" "resources" "devicetaintrules" "operations" "CREATE, DELETE") $controller) }}
    - name: rule
      expression: 'dyn(request.operation == "DELETE" ? oldObject : object)'
  validations:
    - expression: variables.rule.metadata.?labels[?"gpuwitness.io/repair-of"].hasValue()
      message: the controller may write only rules with the label gpuwitness.io/repair-of
      reason: Forbidden
    # A selector that lacks one of the three matches other devices too.
    - expression: >-
        request.operation == "DELETE" ||
        variables.rule.spec.?deviceSelector.?driver.orValue("") == "gpu.nvidia.com" &&
        ["pool", "device"].all(field, variables.rule.spec.?deviceSelector[?field].orValue("") != "") &&
        variables.rule.spec.taint.key == "gpuwitness.io/gpu-failed" && variables.rule.spec.taint.effect == "NoSchedule"
      message: the controller's rule must name NVIDIA's driver, a pool and a device, with the taint gpuwitness.io/gpu-failed:NoSchedule
      reason: Forbidden
---
{{ include "gpuwitness.confinement" (merge (dict "name" "repair-orders" "group" "gpuwitness.io" "version" "*" "resources" "gpuincidents" "operations" "UPDATE") $controller) }}
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: >-
        object.spec == oldObject.spec &&
        {{- include "gpuwitness.unchanged" (list "metadata" "managedFields" "resourceVersion" "annotations") | nindent 8 }} &&
        variables.after.all(key, variables.after[?key] == variables.before[?key]) &&
        variables.before.all(key, key == "gpuwitness.io/repair" || key in variables.after)
      message: outside its status, the controller may only remove an incident's annotation gpuwitness.io/repair
      reason: Forbidden
---
{{ include "gpuwitness.confinement" (merge (dict "name" "repair-leases" "group" "coordination.k8s.io" "resources" "leases" "operations" "CREATE, UPDATE, DELETE" "isLocal" true) $controller) }}
    - name: lease
      expression: 'request.operation == "DELETE" ? oldObject : object'
  validations:
    - expression: variables.lease.metadata.name == "gpuwitness-controller" || variables.lease.metadata.name.startsWith("gpuwitness-remedy-")
      message: the controller may write only its own Lease, and slots of the budget
      reason: Forbidden
{{- end }}
