{{- $name := include "gpuwitness.tokenSecret" . }}
{{- if and $name .Values.podMonitor.enabled (not .Values.metrics.tokenSecret) }}
{{- $namespace := include "gpuwitness.namespace" . }}
{{- /* An upgrade keeps the token, and leaves alone a Secret that was made by hand. */}}
{{- $present := lookup "v1" "Secret" $namespace $name }}
{{- if or (not $present) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present) .Release.Name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" "" $present | default (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
{{- end }}
