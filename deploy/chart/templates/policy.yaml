{{- if .Values.policy }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuwitness.fullname" . }}-policy
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
# Encoded, so that a file in UTF-16 arrives whole.
binaryData:
  policy.yaml: {{ include "gpuwitness.policy" . | b64enc }}
{{- end }}
