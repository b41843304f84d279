{{/*
The start of a policy on the agent's requests, or with isController on the controller's, up to its variables.
Takes the chart's context as root, and the policy's name, group, version, resources, operations and annotations.
*/}}
{{- define "gpuwitness.confinement" -}}
{{- $name := printf "%s-%s" (include "gpuwitness.fullname" .root) .name -}}
{{- $namespace := include "gpuwitness.namespace" .root -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwitness.labels" .root | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- if .isLocal }}
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ $namespace | quote }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwitness.labels" .root | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ .group | default "" | quote }}]
        apiVersions: [{{ with .version }}{{ quote . }}{{ else }}v1{{ end }}]
        resources: [{{ .resources }}]
        operations: [{{ .operations }}]
  matchConditions:
  {{- if .isController }}
    - name: is-the-controller
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ include "gpuwitness.controller" .root }}"
  variables:
  {{- else }}
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ include "gpuwitness.serviceAccount" .root }}"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
  {{- end }}
{{- end }}

{{/* The policy that confines the right to patch pods. Takes root, name and annotations. */}}
{{- define "gpuwitness.jobPodsPolicy" -}}
{{ include "gpuwitness.confinement" (merge (dict "resources" "pods" "operations" "UPDATE") .) }}
  validations:
    - expression: oldObject.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change a pod that is not on that node"'
      reason: Forbidden
    - expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.?controller.orValue(false) && owner.apiVersion == "batch/v1" && owner.kind == "Job")
      message: the agent may change only a Job's pod
      reason: Forbidden
    - expression: >-
        {{- include "gpuwitness.unchanged" (list "metadata" "managedFields" "resourceVersion" "generation") | nindent 8 }} &&
        {{- include "gpuwitness.unchanged" (list "spec" "activeDeadlineSeconds") | nindent 8 }}
      message: the agent may change nothing in a Job's pod but spec.activeDeadlineSeconds
      reason: Forbidden
{{- end }}

{{/* CEL: one part of the object, such as spec, is as it was but for some fields. */}}
{{- define "gpuwitness.unchanged" -}}
{{- $part := first . -}}
[dyn(object).{{ $part }}, dyn(oldObject).{{ $part }}].all(part, part.all(field, field in {{ rest . | toJson }} ||
  dyn(object).{{ $part }}[?field] == dyn(oldObject).{{ $part }}[?field]))
{{- end }}
