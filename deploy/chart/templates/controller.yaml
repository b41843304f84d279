{{- if (.Values.controller).enabled }}
{{- $c := .Values.controller }}
{{- $name := include "gpuwitness.controller" . }}
{{- $namespace := include "gpuwitness.namespace" . }}
{{- $jobs := include "gpuwitness.repairJobs" . | fromYaml }}
{{- $remedy := include "gpuwitness.remedySettings" . | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "gpuwitness.controllerLabels" . | nindent 4 }}
{{- if $jobs }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-jobs
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "gpuwitness.controllerLabels" . | nindent 4 }}
binaryData:
  {{- toYaml $jobs | nindent 2 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "gpuwitness.controllerLabels" . | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 1 $c | int }}
  selector:
    matchLabels:
      {{- include "gpuwitness.controllerSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "gpuwitness.controllerSelector" . | fromYaml) ($c.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- if or $jobs $c.podAnnotations }}
      annotations:
        {{- if $jobs }}
        # The controller reads its Jobs once, so new ones need a new pod.
        checksum/jobs: {{ toYaml $jobs | sha256sum | quote }}
        {{- end }}
        {{- with $c.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- with $c.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift chooses the user itself, and refuses any other. */}}
        {{- if not (include "gpuwitness.preset" . | fromYaml).securityContextConstraints }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") ($c.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- with $c.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $c.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: controller
          image: {{ include "gpuwitness.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/gpuwitness-controller]
          args:
            - --namespace={{ $namespace }}
            - --pod-name=$(POD_NAME)
            - --metrics-listen=:8080
            - --health-listen=:8081
            {{- if not (include "gpuwitness.isConfined" .) }}
            - --gangs=false # the right to patch pods comes only with its admission policy
            {{- end }}
            {{- with $c.keepDays }}
            - --keep-for={{ mul . 24 }}h
            {{- end }}
            {{- with $c.keepIncidents }}
            - --keep-incidents={{ int . }}
            {{- end }}
            {{- if (.Values.repair).enabled }}
            - --repair={{ include "gpuwitness.repairMode" . }}
            - --remedy-budget={{ get $remedy "remedy-budget" }}
            - --remedy-status-taint={{ get $remedy "remedy-status-taint" }}
            - --drain-node={{ .Values.repair.drainNode | default false }}
            {{- end }}
            {{- range $step, $_ := $jobs }}
            - --{{ $step }}-job=/etc/gpuwitness/jobs/{{ $step }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          # So that an upgrade to a Job that cannot be read leaves the old controller running.
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- with $c.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
      {{- if $jobs }}
          volumeMounts:
            - {name: jobs, mountPath: /etc/gpuwitness/jobs, readOnly: true}
      volumes:
        - name: jobs
          configMap:
            name: {{ $name }}-jobs
      {{- end }}
{{- end }}
