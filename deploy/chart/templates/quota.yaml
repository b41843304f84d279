{{- if and (hasPrefix "system-" .Values.priorityClassName) (ne (include "gpuwitness.namespace" .) "kube-system") }}
# GKE admits a pod of a system priority class only where a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "gpuwitness.fullname" . }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
spec:
  hard:
    pods: 100k
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
