{{/*
The start of a policy on the agent's requests, up to its variables. Takes the
chart's context as root, and the policy's name, group, resources and operations.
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
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ .group | default "" | quote }}]
        apiVersions: [v1]
        resources: [{{ .resources }}]
        operations: [{{ .operations }}]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ include "gpuwitness.serviceAccount" .root }}"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
{{- end }}

{{/* CEL: one part of the object, such as spec, is as it was but for some fields. */}}
{{- define "gpuwitness.unchanged" -}}
{{- $part := first . -}}
[dyn(object).{{ $part }}, dyn(oldObject).{{ $part }}].all(part, part.all(field, field in {{ rest . | toJson }} ||
  dyn(object).{{ $part }}[?field] == dyn(oldObject).{{ $part }}[?field]))
{{- end }}
