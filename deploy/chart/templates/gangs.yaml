{{- /* CEL: a pod, or a template of one, asks for restart-gang. The programs take any letter case. */}}
{{- define "gpuwitness.gangs.asks" -}}
{{ . }}.?metadata.?annotations[?"gpuwitness.io/on-fault"].orValue("").trim().lowerAscii() == "restart-gang"
{{- end }}

{{- /* CEL: the request leaves the agent's signal as it was. */}}
{{- define "gpuwitness.gangs.sameSignal" -}}
object.status.?conditions.orValue([]).filter(c, c.type == "gpuwitness.io/GangFault") ==
oldObject.status.?conditions.orValue([]).filter(c, c.type == "gpuwitness.io/GangFault")
{{- end }}

{{- /* The start of a policy on everybody's requests, up to its match conditions. Takes root, name, group, resources and operations. */}}
{{- define "gpuwitness.gangs.policy" -}}
{{- $name := printf "%s-%s" (include "gpuwitness.fullname" .root) .name -}}
{{- range $kind := list "ValidatingAdmissionPolicyBinding" "ValidatingAdmissionPolicy" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwitness.controllerLabels" $.root | nindent 4 }}
spec:
  {{- if hasSuffix "Binding" $kind }}
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- end }}
{{- end }}
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ .group | default "" | quote }}]
        apiVersions: [v1]
        resources: [{{ .resources }}]
        operations: [{{ .operations }}]
{{- end }}

{{- /* The policy that confines the controller's right to patch pods. Takes root, name and annotations. */}}
{{- define "gpuwitness.gangs.confinement" -}}
---
{{ include "gpuwitness.confinement" (merge (dict "resources" "pods, pods/status" "operations" "UPDATE" "isController" true) .) }}
    - name: conditions
      expression: '["gpuwitness.io/GPUFault", "gpuwitness.io/GangPeer", "gpuwitness.io/GangRestart"]'
  validations:
    - expression: >-
        {{ include "gpuwitness.gangs.asks" "oldObject" }}
      message: the controller may change only a pod that asks for restart-gang
      reason: Forbidden
    - expression: >-
        {{- include "gpuwitness.unchanged" (list "metadata" "managedFields" "resourceVersion" "generation") | nindent 8 }} &&
        (request.?subResource.orValue("") == "status" ?
        {{- include "gpuwitness.unchanged" (list "status" "conditions") | nindent 8 }} &&
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) :
        {{- include "gpuwitness.unchanged" (list "spec" "activeDeadlineSeconds") | nindent 8 }})
      message: the controller may change nothing in a pod but spec.activeDeadlineSeconds and the conditions of a gang
      reason: Forbidden
{{- end }}

{{- if and (.Values.controller).enabled (include "gpuwitness.isConfined" .) }}
{{- $name := include "gpuwitness.fullname" . }}
{{ include "gpuwitness.gangs.confinement" (dict "root" . "name" "gang-pods") }}
{{ include "gpuwitness.gangs.policy" (dict "root" . "name" "gang-claims" "resources" "pods, pods/status" "operations" "CREATE, UPDATE") }}
  # One pod of a gang can end the rest. So only somebody who could delete them anyway may
  # put a pod into a gang, and only such a one or an agent may signal for it.
  matchConditions:
    - name: is-in-a-gang
      expression: >-
        {{ include "gpuwitness.gangs.asks" "object" }}
    # The API server converts a pod three more times for a policy that matches, so kubelets' reports must not.
    - name: may-join-or-signal
      expression: >-
        oldObject == null ||
        object.metadata.?annotations != oldObject.metadata.?annotations ||
        object.metadata.?ownerReferences != oldObject.metadata.?ownerReferences ||
        !({{ include "gpuwitness.gangs.sameSignal" . | nindent 8 | trim }})
  variables:
    - name: isNew
      expression: >-
        oldObject == null || !({{ include "gpuwitness.gangs.asks" "oldObject" }})
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([])
    - name: mayDelete
      expression: authorizer.group("").resource("pods").namespace(request.namespace).check("delete").allowed()
  validations:
    - expression: >-
        !variables.isNew && (variables.owners == [] || variables.owners == oldObject.metadata.?ownerReferences.orValue([])) ||
        variables.mayDelete
      message: only somebody who may delete the namespace's pods may put a pod into a gang
      reason: Forbidden
    - expression: >-
        variables.isNew ||
        {{- include "gpuwitness.gangs.sameSignal" . | nindent 8 }} ||
        authorizer.group("").resource("pods").subresource("status").check("patch").allowed() || variables.mayDelete
      message: only the agent may write the condition gpuwitness.io/GangFault
      reason: Forbidden
{{ include "gpuwitness.gangs.policy" (dict "root" . "name" "gang-jobs" "group" "batch" "resources" "jobs" "operations" "CREATE, UPDATE") }}
  matchConditions:
    - name: joins-a-jobset
      expression: >-
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "JobSet" &&
          (oldObject == null || !oldObject.metadata.?ownerReferences.orValue([]).exists(old, old.uid == owner.uid))) &&
        {{ include "gpuwitness.gangs.asks" "object.spec.template" }}
  validations:
    - expression: authorizer.group("batch").resource("jobs").namespace(request.namespace).check("delete").allowed()
      message: only somebody who may delete the namespace's Jobs may put a Job into a gang
      reason: Forbidden
{{- /* As in confinement-stopgap.yaml, a hook confines the right until Helm has made the policy. */}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $isBound := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicyBinding" "" (print $name "-gang-pods") }}
{{- $isLeftOver := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicy" "" (print $name "-gang-stopgap") }}
{{- if or (not $isBound) $isLeftOver }}
{{- range $hook, $deletion := dict "pre-install,pre-upgrade" "before-hook-creation" "post-install,post-upgrade" "before-hook-creation,hook-succeeded" }}
{{ include "gpuwitness.gangs.confinement" (dict "root" $ "name" "gang-stopgap" "annotations" (dict "helm.sh/hook" $hook "helm.sh/hook-delete-policy" $deletion)) }}
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-gangs
  labels:
    {{- include "gpuwitness.controllerLabels" . | nindent 4 }}
rules:
  # Mark a gang's pods, and end them by their deadline. The policy gang-pods allows no more.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # After a fault, find out whose the pod is, and whether that owner restarts the others itself.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-gangs
  labels:
    {{- include "gpuwitness.controllerLabels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}-gangs
subjects:
  - kind: ServiceAccount
    name: {{ include "gpuwitness.controller" . }}
    namespace: {{ include "gpuwitness.namespace" . | quote }}
{{- end }}
{{- end }}
