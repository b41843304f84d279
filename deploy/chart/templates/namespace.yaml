{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
    # The agent uses the host's network, processes and files.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
{{- end }}
