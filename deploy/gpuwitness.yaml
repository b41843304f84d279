# The gpuwitness agent, on every GPU node. docs/install.md says what to change.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuwitness
  labels:
    # The agent is privileged, and uses the host's network, processes and files.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
# GKE admits system-node-critical pods only where a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpuwitness
  namespace: gpuwitness
spec:
  hard:
    pods: 100k
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuwitness
  namespace: gpuwitness
---
# RBAC cannot say "this node only". The agent asks only about its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwitness
rules:
  # The kubelet names a GPU's holder; its UID and start times are in the Pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # An Event shows in `kubectl describe node` only with the Node's UID.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Keep the conditions GPUProblem and GPUDevicePluginProblem true to the facts.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Mark a victim with gpuwitness.io/GPUFault, so that its Job can retry for free.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Report a fault, and raise the count when it repeats.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # Find the Deployment that owns a pod, to put the Event there too.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwitness
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwitness
subjects:
  - kind: ServiceAccount
    name: gpuwitness
    namespace: gpuwitness
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuwitness
  namespace: gpuwitness
  labels:
    app.kubernetes.io/name: gpuwitness
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuwitness
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Not all at once: a plain httpGet probe fails while the agent is away.
      # Not one at a time: blind agents are unready, and use up this allowance.
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuwitness
    spec:
      serviceAccountName: gpuwitness
      # A full node must still make room for the agent, and never evict it.
      priorityClassName: system-node-critical
      # A hostPort would hide the caller, and only the node may see pod names.
      hostNetwork: true
      # An Xid names a host pid, whose cgroup says which container faulted.
      hostPID: true
      # A tainted or cordoned GPU node is the one that most needs watching.
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # Any one of these is enough.
            nodeSelectorTerms:
              - matchExpressions: # your own choice
                  - {key: gpuwitness.io/enabled, operator: In, values: ["true"]}
              - matchExpressions: # GPU Operator
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
              - matchExpressions: # Node Feature Discovery, by vendor
                  - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
              - matchExpressions: # Node Feature Discovery, 3D controller
                  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
              - matchExpressions: # Node Feature Discovery, VGA controller
                  - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
              - matchExpressions: # GKE
                  - {key: cloud.google.com/gke-accelerator, operator: Exists}
              - matchExpressions: # Karpenter on AWS
                  - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
              - matchExpressions: # EKS Auto Mode
                  - {key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}
              - matchExpressions: # AKS
                  - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
      containers:
        - name: agent
          image: gpuwitness:0.1.0
          # Each flag of `gpuwitness agent` is also GPUWITNESS_<FLAG>.
          env:
            - name: GPUWITNESS_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: 9479
          # Both are about the agent, never about a GPU.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # No nvidia.com/gpu: that would take a GPU from the workloads. No CPU
          # limit: a throttled agent answers probes late.
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
            limits:
              memory: 512Mi
          securityContext:
            # No capability lets a container open /dev/kmsg or /dev/nvidia*.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          # The default, /dev/termination-log, would be created in the host's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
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
            # Who holds which GPU. The directory, since each start of the
            # kubelet replaces the socket.
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
            # The device plugin's socket, and the kubelet's checkpoint with the holders' pod UIDs.
            - name: device-plugins
              mountPath: /var/lib/kubelet/device-plugins
              readOnly: true
            # The agent's own state, which outlives its pod.
            - name: state
              mountPath: /var/lib/gpuwitness
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: host
          hostPath: {path: /, type: Directory}
        - name: pod-resources
          hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: state
          hostPath: {path: /var/lib/gpuwitness, type: DirectoryOrCreate}
