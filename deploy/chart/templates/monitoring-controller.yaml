{{- if and .Values.podMonitor.enabled (.Values.controller).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpuwitness.controller" . | quote }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- merge (dict) (.Values.podMonitor.labels | default dict) (include "gpuwitness.controllerLabels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwitness.controllerSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ . | quote }}
      {{- end }}
      relabelings:
        # The alert GPUWitnessControllerDown looks for this name.
        - {action: replace, targetLabel: job, replacement: gpuwitness-controller}
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
