{{- if .Values.prometheusRule.enabled }}
{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
{{- range $group := $rules.groups }}
{{- range $rule := $group.rules }}
{{- if and $rule.alert $.Values.prometheusRule.runbookURL }}
{{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" $.Values.prometheusRule.runbookURL (lower $rule.alert)) }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpuwitness.fullname" . | quote }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- merge (dict) (.Values.prometheusRule.labels | default dict) (include "gpuwitness.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
