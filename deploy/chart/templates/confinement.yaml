{{- if include "gpuwitness.isConfined" . }}
{{- $repair := .Values.repairCondition | splitList "=" | first }}
{{- $conditions := concat (list "GPUProblem" "GPUDevicePluginProblem" $repair) (.Values.confinement.extraConditions | default list) | compact | uniq }}
{{- $sameMetadata := include "gpuwitness.unchanged" (list "metadata" "managedFields" "resourceVersion" "generation") }}
{{- $sameStatus := include "gpuwitness.unchanged" (list "status" "conditions") }}
# These policies narrow what RBAC grants the agent. They grant nothing.
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-node" "resources" "nodes, nodes/status" "operations" "UPDATE") }}
    - name: conditions
      expression: '{{ toJson $conditions }}'
  validations:
    - expression: oldObject.metadata.name == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change another node"'
      reason: Forbidden
    - expression: >-
        {{- $sameMetadata | nindent 8 }} &&
        {{- include "gpuwitness.unchanged" (list "spec" "taints") | nindent 8 }} &&
        {{- $sameStatus | nindent 8 }}
      message: the agent may change only a node's taints and conditions
      reason: Forbidden
    - expression: >-
        object.spec.?taints.orValue([]).filter(t, t.key != "gpuwitness.io/gpu-failed" || t.effect != "NoSchedule") ==
        oldObject.spec.?taints.orValue([]).filter(t, t.key != "gpuwitness.io/gpu-failed" || t.effect != "NoSchedule")
      message: the agent may change no taint but gpuwitness.io/gpu-failed:NoSchedule
      reason: Forbidden
    - expression: >-
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions))
      messageExpression: >-
        "the agent may change no condition but " + variables.conditions.join(", ") +
        ": add the type of --repair-condition to this policy"
      reason: Forbidden
---
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-pods" "resources" "pods/status" "operations" "UPDATE") }}
  validations:
    - expression: oldObject.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change a pod that is not on that node"'
      reason: Forbidden
    # A write to the status can change labels too, and so a Service's endpoints.
    - expression: >-
        {{- $sameMetadata | nindent 8 }} &&
        {{- $sameStatus | nindent 8 }} &&
        object.status.?conditions.orValue([]).filter(c, c.type != "gpuwitness.io/GPUFault") ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != "gpuwitness.io/GPUFault")
      message: the agent may change nothing in a pod but the condition gpuwitness.io/GPUFault
      reason: Forbidden
---
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-events" "resources" "events" "operations" "CREATE, UPDATE") }}
    - name: versions
      expression: '[dyn(object), dyn(oldObject)].filter(event, event != null)'
  validations:
    - expression: >-
        variables.versions.all(event,
          event.?source.?component.orValue("") == "gpuwitness" && event.?source.?host.orValue("") == variables.node &&
          event.?reportingComponent.orValue("") == "gpuwitness.io/agent" && event.?reportingInstance.orValue("") == variables.node &&
          event.?reason.orValue("").startsWith("GPU"))
      messageExpression: '"the agent of " + variables.node + " may write only GPU Events, in its own name"'
      reason: Forbidden
    - expression: >-
        variables.versions.all(event,
          event.involvedObject.?kind.orValue("") != "Node" || event.involvedObject.?name.orValue("") == variables.node)
      messageExpression: '"the agent of " + variables.node + " may not write an Event about another node"'
      reason: Forbidden
{{- /* The rest holds with no remedy too, for rights that are granted apart from the chart. */}}
---
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-leases" "group" "coordination.k8s.io" "resources" "leases" "operations" "CREATE, UPDATE, DELETE" "isLocal" true) }}
    # An update may take over the slot of a node that has recovered or gone.
    - name: lease
      expression: 'request.operation == "DELETE" ? oldObject : object'
  validations:
    - expression: >-
        variables.lease.metadata.name.startsWith("gpuwitness-remedy-") &&
        variables.lease.spec.?holderIdentity.orValue("") == variables.node
      messageExpression: '"the agent of " + variables.node + " may write only slots of the budget, for that node"'
      reason: Forbidden
---
# Admission sees the Eviction and not its pod, so it cannot tell the pod's node.
{{ include "gpuwitness.confinement" (dict "root" . "name" "evictions" "resources" "pods/eviction" "operations" "CREATE") }}
  validations:
    - expression: >-
        variables.node != "(no node)" && dyn(object).?deleteOptions.?preconditions.?uid.hasValue() &&
        dyn(object).deleteOptions.all(option, option in ["preconditions", "dryRun"])
      message: the agent may evict a pod only by its UID, and with its whole grace period
      reason: Forbidden
{{- end }}
