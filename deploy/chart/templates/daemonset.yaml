{{- $preset := include "gpuwitness.preset" . | fromYaml }}
{{- $needsNVIDIARuntime := and (not .Values.privileged) .Values.nvml.enabled }}
{{- $annotations := merge (dict) (.Values.podAnnotations | default dict) (ternary ($preset.nvidiaAnnotations | default dict) dict $needsNVIDIARuntime) }}
{{- $podResources := .Values.hostPaths.podResources | default $preset.podResources }}
{{- $pods := .Values.hostPaths.pods | default (print ($podResources | clean | dir) "/pods") | clean }}
{{- $usesCRI := include "gpuwitness.usesCRI" . }}
{{- $criDir := and $usesCRI (not .Values.privileged) (include "gpuwitness.criSocket" . | dir) }}
{{- $args := .Values.extraArgs | default list }}
{{- $variables := include "gpuwitness.settings" . | fromYaml }}
{{- range $flag, $value := include "gpuwitness.remedySettings" . | fromYaml }}
  {{- if or (include "gpuwitness.remedies" $) $.Values.remedy.dryRun }}
    {{- $args = append $args (printf "--%s=%s" $flag $value) }}
  {{- else }}
    {{- $_ := set $variables (print "GPUWITNESS_" ($flag | upper | replace "-" "_")) $value }}
  {{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuwitness.fullname" . }}
  namespace: {{ include "gpuwitness.namespace" . | quote }}
  labels:
    {{- include "gpuwitness.labels" . | nindent 4 }}
  {{- with .Values.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwitness.selectorLabels" . | nindent 6 }}
  updateStrategy:
    {{- include "gpuwitness.updateStrategy" . | nindent 4 }}
  # The old agent answers a new pod's probes. It stays if the new one exits at its start.
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- merge (include "gpuwitness.selectorLabels" . | fromYaml) (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- if .Values.policy }}
        # The agent reads its policy once, so a new one needs a new pod.
        checksum/policy: {{ include "gpuwitness.policy" . | sha256sum | quote }}
        {{- end }}
        {{- merge $annotations (dict "kubectl.kubernetes.io/default-container" "agent") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gpuwitness.serviceAccount" . | quote }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with include "gpuwitness.runtimeClass" . }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # A hostPort would hide the caller, and only the node may see pod names.
      hostNetwork: true
      # The GPU Operator offers DCGM as a Service, which the node's own DNS does not know.
      dnsPolicy: {{ .Values.dnsPolicy | default "ClusterFirstWithHostNet" }}
      # An Xid names a host pid, whose cgroup says which container faulted.
      hostPID: true
      # A Service named gpuwitness-… must not set the agent's variables.
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      affinity:
        {{- include "gpuwitness.affinity" . | nindent 8 }}
      # This only names the port, for Prometheus to find. On the host's network, the
      # scheduler would keep a new agent from starting beside an old one that named it.
      initContainers:
        - name: version
          image: {{ include "gpuwitness.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [version]
          ports:
            - name: http
              containerPort: {{ int .Values.port }}
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      containers:
        - name: agent
          image: {{ include "gpuwitness.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with $args }}
          args: {{ prepend . "agent" | toJson }}
          {{- end }}
          # Each flag of `gpuwitness agent` is also GPUWITNESS_<FLAG>.
          env:
            - name: GPUWITNESS_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range $name, $value := $variables }}
            - name: {{ $name }}
              value: {{ $value | quote }}
            {{- end }}
            {{- if $needsNVIDIARuntime }}
            # NVIDIA's runtime adds the GPUs and NVML, and takes no GPU from a workload.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: utility
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # Both are about the agent, never about a GPU.
          livenessProbe:
            httpGet: {path: /healthz, port: {{ int .Values.port -}} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: {{ int .Values.port -}} }
            periodSeconds: 5
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsUser: 0 # the kubelet's socket is root's
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            # No capability lets a container open /dev/kmsg or /dev/nvidia*.
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            {{- with $preset.seLinuxType }}
            seLinuxOptions:
              type: {{ . }}
            {{- end }}
            {{- end }}
          # The default, /dev/termination-log, would be created in the host's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- if .Values.privileged }}
            # /dev/kmsg and /dev/nvidia*. A container's own /dev is a copy made
            # at its start, which misses a driver that loads later.
            - name: dev
              mountPath: /dev
            # Where the NVML library is looked for. Propagation shows the GPU
            # Operator's driver, which is mounted late, at /run/nvidia/driver.
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            {{- end }}
            # Who holds which GPU. The directory, since each start of the
            # kubelet replaces the socket.
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
            # The device plugin's socket, and the kubelet's checkpoint with the holders' pod UIDs.
            - name: device-plugins
              mountPath: /var/lib/kubelet/device-plugins
              readOnly: true
            {{- with $criDir }}
            # The runtime's socket. The directory, since each start of the runtime
            # replaces the socket, and with propagation, since its mounts come and go.
            - name: cri
              mountPath: {{ print "/host" . | quote }}
              readOnly: true
              mountPropagation: HostToContainer
            {{- end }}
            {{- if $usesCRI }}
            # Where a restart's reason is written, at the path that the runtime reports.
            # Without propagation, the agent would keep other pods' volumes mounted.
            - name: pods
              mountPath: {{ $pods | quote }}
              mountPropagation: HostToContainer
            {{- end }}
            # The agent's own state, which outlives its pod.
            - name: state
              mountPath: /var/lib/gpuwitness
            {{- if .Values.policy }}
            - name: policy
              mountPath: /etc/gpuwitness
              readOnly: true
            {{- end }}
            {{- if include "gpuwitness.tokenSecret" . }}
            - name: metrics-token
              mountPath: /etc/gpuwitness-metrics
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if .Values.privileged }}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: host
          hostPath: {path: /, type: Directory}
        {{- end }}
        - name: pod-resources
          hostPath: {path: {{ $podResources | quote }}, type: Directory}
        - name: device-plugins
          hostPath: {path: {{ .Values.hostPaths.devicePlugins | default $preset.devicePlugins | quote }}, type: Directory}
        {{- with $criDir }}
        - name: cri
          hostPath: {path: {{ . | quote }}{{ if not $preset.kubeletIsContained }}, type: Directory{{ end }}}
        {{- end }}
        {{- if $usesCRI }}
        - name: pods
          hostPath: {path: {{ $pods | quote }}, type: Directory}
        {{- end }}
        - name: state
          hostPath: {path: {{ .Values.hostPaths.state | default $preset.state | quote }}{{ if not $preset.kubeletIsContained }}, type: DirectoryOrCreate{{ end }}}
        {{- if .Values.policy }}
        - name: policy
          configMap:
            name: {{ include "gpuwitness.fullname" . }}-policy
        {{- end }}
        {{- with include "gpuwitness.tokenSecret" . }}
        # Until this Secret exists, /metrics names pods only to the node. It can be
        # made or changed while the agent runs.
        - name: metrics-token
          secret: {secretName: {{ . | quote }}, optional: true}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
