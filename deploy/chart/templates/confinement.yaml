{{- if include "gpuwitness.isConfined" . }}
{{- $repair := .Values.repairCondition | splitList "=" | first }}
{{- $conditions := concat (list "GPUProblem" "GPUDevicePluginProblem" "GPUDegraded" "GPUNetworkProblem" $repair) (.Values.confinement.extraConditions | default list) | compact | uniq }}
{{- $sameMetadata := include "gpuwitness.unchanged" (list "metadata" "managedFields" "resourceVersion" "generation") }}
{{- $sameStatus := include "gpuwitness.unchanged" (list "status" "conditions") }}
# These policies narrow what RBAC grants the agent. They grant nothing.
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-node" "resources" "nodes, nodes/status" "operations" "UPDATE") }}
    - name: conditions
      expression: '{{ toJson $conditions }}'
    - name: taints
      expression: >-
        ["gpuwitness.io/gpu-failed", "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-gpu-failed",
         "gpuwitness.io/degraded", "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-degraded"]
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
        object.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints) || t.effect != "NoSchedule") ==
        oldObject.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints) || t.effect != "NoSchedule")
      message: the agent may change no taint but its own, with the effect NoSchedule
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
    - name: conditions
      expression: '["gpuwitness.io/GPUFault", "gpuwitness.io/GangFault", "gpuwitness.io/GangCulprit"]'
  validations:
    - expression: oldObject.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change a pod that is not on that node"'
      reason: Forbidden
    # A write to the status can change labels too, and so a Service's endpoints.
    - expression: >-
        {{- $sameMetadata | nindent 8 }} &&
        {{- $sameStatus | nindent 8 }} &&
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions))
      messageExpression: '"the agent may change nothing in a pod but the conditions " + variables.conditions.join(", ")'
      reason: Forbidden
---
{{ include "gpuwitness.jobPodsPolicy" (dict "root" . "name" "own-job-pods") }}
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
---
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-incidents" "group" "gpuwitness.io" "version" "*" "resources" "gpuincidents" "operations" "CREATE, UPDATE") }}
    # A name is the node's, cut to 200 letters, and then ten hex digits.
    - name: stem
      expression: 'object.metadata.name.matches("-[0-9a-f]{10}$") ? object.metadata.name.substring(0, size(object.metadata.name) - 11) : ""'
    - name: ownStem
      expression: 'size(variables.node) > 200 ? variables.node.substring(0, 200) : variables.node'
  validations:
    - expression: '[dyn(object), dyn(oldObject)].all(incident, incident == null || incident.spec.node == variables.node)'
      messageExpression: '"the agent of " + variables.node + " may not write an incident of another node"'
      reason: Forbidden
    - expression: variables.ownStem.startsWith(variables.stem) && variables.ownStem.substring(size(variables.stem)).matches("^[-.]*$")
      messageExpression: '"the agent of " + variables.node + " may name an incident only after that node"'
      reason: Forbidden
    # An annotation is an order to the controller. The API server itself keeps such a write from the status.
    - expression: >-
        ["annotations", "labels", "finalizers", "ownerReferences"].all(field,
          oldObject == null ? !dyn(object).metadata[?field].hasValue() : dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])
      message: the agent may write only an incident's spec
      reason: Forbidden
{{- /* The rest holds with no remedy too, for rights that are granted apart from the chart. */}}
---
{{ include "gpuwitness.confinement" (dict "root" . "name" "own-leases" "group" "coordination.k8s.io" "resources" "leases" "operations" "CREATE, UPDATE, DELETE" "isLocal" true) }}
    - name: versions
      expression: '[dyn(object), dyn(oldObject)].filter(lease, lease != null)'
  validations:
    - expression: >-
        variables.versions.all(lease,
          lease.metadata.name.startsWith("gpuwitness-remedy-") && lease.?spec.?holderIdentity.orValue("") == variables.node)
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
