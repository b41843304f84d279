{{/* The name of the controller's objects, its ServiceAccount among them. */}}
{{- define "gpuwitness.controller" -}}
{{ include "gpuwitness.fullname" . }}-controller
{{- end }}

{{/* Whatever has the agent's name label is taken for an agent, so the controller has its own. */}}
{{- define "gpuwitness.controllerSelector" -}}
app.kubernetes.io/name: gpuwitness-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuwitness.controllerLabels" -}}
{{- merge (include "gpuwitness.controllerSelector" . | fromYaml) (include "gpuwitness.labels" . | fromYaml) | toYaml -}}
{{- end }}

{{/* The controller's --repair. --reuse-values may bring no repair, controller or crds. */}}
{{- define "gpuwitness.repairMode" -}}
{{- if not (.Values.repair).enabled }}off{{ else if or .Values.repair.dryRun .Values.remedy.dryRun }}dry-run{{ else }}on{{ end -}}
{{- end }}

{{/* Nothing, unless repair really acts. */}}
{{- define "gpuwitness.repairs" -}}
{{- if eq (include "gpuwitness.repairMode" .) "on" }}true{{ end -}}
{{- end }}

{{/* The file of each Job that repair has, in base64, which keeps any encoding whole. */}}
{{- define "gpuwitness.repairJobs" -}}
{{- if (.Values.repair).enabled -}}
{{- range $step, $job := .Values.repair.jobs -}}
{{- if $job }}
{{ $step }}: {{ kindIs "string" $job | ternary $job (toYaml $job) | b64enc | quote }}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Nothing, unless the cluster has a definition of GPUIncident that is not this release's. */}}
{{- define "gpuwitness.hasForeignDefinition" -}}
{{- with lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "gpuincidents.gpuwitness.io" -}}
{{- $notes := .metadata.annotations | default dict -}}
{{- if or (ne (get $notes "meta.helm.sh/release-name") $.Release.Name) (ne (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace) }}true{{ end -}}
{{- end -}}
{{- end }}

{{- define "gpuwitness.installsDefinition" -}}
{{- $install := toString (.Values.crds).install -}}
{{- if or (eq $install "true") (and (eq $install "auto") (not (include "gpuwitness.hasForeignDefinition" .))) }}true{{ end -}}
{{- end }}

{{/* A binding to the controller, and the start of its role, up to the rules. Takes root, and for a Role, isLocal. */}}
{{- define "gpuwitness.controllerRole" -}}
{{- $name := include "gpuwitness.controller" .root -}}
{{- $namespace := include "gpuwitness.namespace" .root -}}
{{- $kind := empty .isLocal | ternary "ClusterRole" "Role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if .isLocal }}
  namespace: {{ $namespace | quote }}
  {{- end }}
  labels:
    {{- include "gpuwitness.controllerLabels" .root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if .isLocal }}
  namespace: {{ $namespace | quote }}
  {{- end }}
  labels:
    {{- include "gpuwitness.controllerLabels" .root | nindent 4 }}
{{- end }}
