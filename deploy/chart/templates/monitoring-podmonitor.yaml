{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpuwitness.fullname" . | quote }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- merge (dict) (.Values.podMonitor.labels | default dict) (include "gpuwitness.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwitness.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      {{- with .Values.podMonitor.interval }}
      interval: {{ . | quote }}
      {{- end }}
      {{- with include "gpuwitness.tokenSecret" . }}
      # Without the token, the agent names no pod, and no alert finds a namespace's owner.
      authorization:
        type: Bearer
        credentials: {name: {{ . | quote }}, key: token}
      {{- end }}
      honorLabels: true
      relabelings:
        # The alert GPUWitnessDown needs both, to name the node of a scrape that fails.
        - {action: replace, targetLabel: job, replacement: gpuwitness}
        - {action: replace, targetLabel: hostname, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # So these name only workloads, and an upgrade of the agent starts no new series.
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
