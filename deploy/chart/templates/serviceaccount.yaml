{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gpuwitness.serviceAccount" . | quote }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
