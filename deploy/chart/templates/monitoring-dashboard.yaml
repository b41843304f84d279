{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" (include "gpuwitness.fullname" .) | quote }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- merge (dict) (.Values.dashboard.labels | default dict) (dict "grafana_dashboard" "1") (include "gpuwitness.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  gpuwitness.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
