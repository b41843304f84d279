{{/* The name of the release's objects. It leaves room for a suffix. */}}
{{- define "gpuwitness.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-gpuwitness" .Release.Name) (contains "gpuwitness" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimAll "-." -}}
{{- end }}

{{- define "gpuwitness.namespace" -}}
{{- .Values.namespaceOverride | default .Release.Namespace -}}
{{- end }}

{{- define "gpuwitness.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "gpuwitness.fullname" .) -}}
{{- end }}

{{/* The kubectl plugin finds agents by the first label, so no value changes it. */}}
{{- define "gpuwitness.selectorLabels" -}}
app.kubernetes.io/name: gpuwitness
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuwitness.labels" -}}
{{- $ours := include "gpuwitness.selectorLabels" . | fromYaml -}}
{{- $_ := set $ours "app.kubernetes.io/version" .Chart.AppVersion -}}
{{- $_ = set $ours "app.kubernetes.io/managed-by" .Release.Service -}}
{{- $_ = set $ours "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_") -}}
{{- merge $ours (.Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{- define "gpuwitness.image" -}}
{{- with .Values.image -}}
{{- if .digest }}{{ .repository }}@{{ .digest }}{{ else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end }}

{{/* The Secret whose token shows pod names in /metrics, or nothing if there are none to show. */}}
{{- define "gpuwitness.tokenSecret" -}}
{{- if .Values.metrics.podLabels -}}
{{- .Values.metrics.tokenSecret | default (printf "%s-metrics" (include "gpuwitness.fullname" .)) -}}
{{- end -}}
{{- end }}

{{/* The chosen entry of presets.yaml, filled in from the default one. */}}
{{- define "gpuwitness.preset" -}}
{{- $presets := .Files.Get "presets.yaml" | fromYaml -}}
{{- merge (get $presets (.Values.preset | default "default")) $presets.default | toYaml -}}
{{- end }}

{{/* Nothing, unless the agent evicts. A repair has it do so. */}}
{{- define "gpuwitness.evicts" -}}
{{- if or .Values.remedy.evict (include "gpuwitness.repairs" .) }}true{{ end -}}
{{- end }}

{{/* The remedies that are on, as --remedy takes them. */}}
{{- define "gpuwitness.remedies" -}}
{{- with .Values.remedy -}}
{{- list (and .taint "taint") (and .taintDegraded "taint-degraded") (and (include "gpuwitness.evicts" $) "evict") | compact | join "," -}}
{{- end -}}
{{- end }}

{{/* The keys of the taints that those remedies set, with spaces between. */}}
{{- define "gpuwitness.taints" -}}
{{- with .Values.remedy -}}
{{- $prefix := empty .statusTaint | ternary "gpuwitness.io/" "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-" -}}
{{- list (and .taint (print $prefix "gpu-failed")) (and .taintDegraded (print $prefix "degraded")) | compact | join " " -}}
{{- end -}}
{{- end }}

{{/* The API version of MutatingAdmissionPolicy to use, or nothing for no injection. */}}
{{- define "gpuwitness.injectionAPI" -}}
{{- if .Values.injection.enabled -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1
{{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1beta1
{{- end -}}
{{- end -}}
{{- end }}

{{/*
Nothing, unless the agent is confined. This goes by the version, which also
brought the node's name into tokens, and which `helm template` has too.
*/}}
{{- define "gpuwitness.isConfined" -}}
{{- if and .Values.confinement.enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}true{{ end -}}
{{- end }}

{{- define "gpuwitness.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpuwitness.serviceAccount" . | quote }}
    namespace: {{ include "gpuwitness.namespace" . | quote }}
{{- end }}
