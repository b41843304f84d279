# The gpuwitness agent, for Kubernetes 1.30 and later: see docs/install.md.
# Rendered from the chart by render.sh, so change the chart instead.
---
apiVersion: v1
kind: Namespace
metadata:
  name: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
    # The agent uses the host's network, processes and files.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
# GKE admits a pod of a system priority class only where a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpuwitness
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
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
  name: "gpuwitness"
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
---
# RBAC cannot say "this node only". The admission policies do, for writes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwitness
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
rules:
  # The kubelet names a GPU's holder; its UID and start times are in the Pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # An Event shows in `kubectl describe node` only with the Node's UID.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # A namespace asks for protection with the label gpuwitness.io/on-fault.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Keep GPUProblem and the agent's other conditions true to the facts.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Mark a victim with gpuwitness.io/GPUFault, so that its Job can retry for free.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # End a Job's pod by its deadline, so that it fails even if it exits 0. This right
  # could also change any pod's image, so it comes only with the policy own-job-pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  # Report a fault, and raise the count when it repeats.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # Find the Deployment that owns a pod, to put the Event there too.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  # Only a DRA claim says which of its GPUs a container got, and which it merely monitors.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # Keep a record of each fault that outlives the node.
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents]
    verbs: [get, list, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwitness
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwitness
subjects:
  - kind: ServiceAccount
    name: "gpuwitness"
    namespace: "gpuwitness"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuwitness
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuwitness
      app.kubernetes.io/instance: "gpuwitness"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  # The old agent answers a new pod's probes. It stays if the new one exits at its start.
  minReadySeconds: 5
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpuwitness
        app.kubernetes.io/name: gpuwitness
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: "gpuwitness"
      priorityClassName: "system-node-critical"
      # A hostPort would hide the caller, and only the node may see pod names.
      hostNetwork: true
      # The GPU Operator offers DCGM as a Service, which the node's own DNS does not know.
      dnsPolicy: ClusterFirstWithHostNet
      # An Xid names a host pid, whose cgroup says which container faulted.
      hostPID: true
      # A Service named gpuwitness-… must not set the agent's variables.
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: gpuwitness.io/enabled
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-10de.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0302_10de.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0300_10de.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: cloud.google.com/gke-accelerator
                operator: Exists
            - matchExpressions:
              - key: karpenter.k8s.aws/instance-gpu-manufacturer
                operator: In
                values:
                - nvidia
            - matchExpressions:
              - key: eks.amazonaws.com/instance-gpu-manufacturer
                operator: In
                values:
                - nvidia
            - matchExpressions:
              - key: kubernetes.azure.com/accelerator
                operator: In
                values:
                - nvidia
      # This only names the port, for Prometheus to find. On the host's network, the
      # scheduler would keep a new agent from starting beside an old one that named it.
      initContainers:
        - name: version
          image: gpuwitness:0.2.0
          imagePullPolicy: IfNotPresent
          args: [version]
          ports:
            - name: http
              containerPort: 9479
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 0
              memory: 0
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      containers:
        - name: agent
          image: gpuwitness:0.2.0
          imagePullPolicy: IfNotPresent
          # Each flag of `gpuwitness agent` is also GPUWITNESS_<FLAG>.
          env:
            - name: GPUWITNESS_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: GPUWITNESS_METRICS_TOKEN_FILE
              value: "/etc/gpuwitness-metrics/token"
            - name: GPUWITNESS_STANDBY
              value: "true"
          # Both are about the agent, never about a GPU.
          livenessProbe:
            httpGet: {path: /healthz, port: 9479}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 9479}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 0
              memory: 0
          securityContext:
            runAsUser: 0 # the kubelet's socket is root's
            readOnlyRootFilesystem: true
            # No capability lets a container open /dev/kmsg or /dev/nvidia*.
            privileged: true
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
            # Where a restart's reason is written, at the path that the runtime reports.
            # Without propagation, the agent would keep other pods' volumes mounted.
            - name: pods
              mountPath: "/var/lib/kubelet/pods"
              mountPropagation: HostToContainer
            # The agent's own state, which outlives its pod.
            - name: state
              mountPath: /var/lib/gpuwitness
            - name: metrics-token
              mountPath: /etc/gpuwitness-metrics
              readOnly: true
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: host
          hostPath: {path: /, type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pods
          hostPath: {path: "/var/lib/kubelet/pods", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/gpuwitness", type: DirectoryOrCreate}
        # Until this Secret exists, /metrics names pods only to the node. It can be
        # made or changed while the agent runs.
        - name: metrics-token
          secret: {secretName: "gpuwitness-metrics", optional: true}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-own-node
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status]
        operations: [UPDATE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
    - name: conditions
      expression: '["GPUProblem","GPUDevicePluginProblem","GPUDegraded","GPUNetworkProblem","AcceleratedHardwareReady"]'
    - name: taints
      expression: >-
        ["gpuwitness.io/gpu-failed", "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-gpu-failed",
         "gpuwitness.io/degraded", "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-degraded"]
  validations:
    - expression: oldObject.metadata.name == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change another node"'
      reason: Forbidden
    - expression: >-
        [dyn(object).metadata, dyn(oldObject).metadata].all(part, part.all(field, field in ["managedFields","resourceVersion","generation"] ||
          dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])) &&
        [dyn(object).spec, dyn(oldObject).spec].all(part, part.all(field, field in ["taints"] ||
          dyn(object).spec[?field] == dyn(oldObject).spec[?field])) &&
        [dyn(object).status, dyn(oldObject).status].all(part, part.all(field, field in ["conditions"] ||
          dyn(object).status[?field] == dyn(oldObject).status[?field]))
      message: the agent may change only a node's taints and conditions
      reason: Forbidden
    - expression: >-
        object.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints) || t.effect != "NoSchedule") ==
        oldObject.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints) || t.effect != "NoSchedule")
      message: the agent may change no taint but its own, with the effect NoSchedule
      reason: Forbidden
    - expression: >-
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions))
      messageExpression: >-
        "the agent may change no condition but " + variables.conditions.join(", ") +
        ": add the type of --repair-condition to this policy"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-own-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/status]
        operations: [UPDATE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
    - name: conditions
      expression: '["gpuwitness.io/GPUFault", "gpuwitness.io/GangFault", "gpuwitness.io/GangCulprit"]'
  validations:
    - expression: oldObject.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change a pod that is not on that node"'
      reason: Forbidden
    # A write to the status can change labels too, and so a Service's endpoints.
    - expression: >-
        [dyn(object).metadata, dyn(oldObject).metadata].all(part, part.all(field, field in ["managedFields","resourceVersion","generation"] ||
          dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])) &&
        [dyn(object).status, dyn(oldObject).status].all(part, part.all(field, field in ["conditions"] ||
          dyn(object).status[?field] == dyn(oldObject).status[?field])) &&
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions))
      messageExpression: '"the agent may change nothing in a pod but the conditions " + variables.conditions.join(", ")'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-own-job-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
  validations:
    - expression: oldObject.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"the agent of " + variables.node + " may not change a pod that is not on that node"'
      reason: Forbidden
    - expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.?controller.orValue(false) && owner.apiVersion == "batch/v1" && owner.kind == "Job")
      message: the agent may change only a Job's pod
      reason: Forbidden
    - expression: >-
        [dyn(object).metadata, dyn(oldObject).metadata].all(part, part.all(field, field in ["managedFields","resourceVersion","generation"] ||
          dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])) &&
        [dyn(object).spec, dyn(oldObject).spec].all(part, part.all(field, field in ["activeDeadlineSeconds"] ||
          dyn(object).spec[?field] == dyn(oldObject).spec[?field]))
      message: the agent may change nothing in a Job's pod but spec.activeDeadlineSeconds
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-own-events
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [events]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
    - name: versions
      expression: '[dyn(object), dyn(oldObject)].filter(event, event != null)'
  validations:
    - expression: >-
        variables.versions.all(event,
          event.?source.?component.orValue("") == "gpuwitness" && event.?source.?host.orValue("") == variables.node &&
          event.?reportingComponent.orValue("") == "gpuwitness.io/agent" && event.?reportingInstance.orValue("") == variables.node &&
          event.?reason.orValue("").startsWith("GPU"))
      messageExpression: '"the agent of " + variables.node + " may write only GPU Events, in its own name"'
      reason: Forbidden
    - expression: >-
        variables.versions.all(event,
          event.involvedObject.?kind.orValue("") != "Node" || event.involvedObject.?name.orValue("") == variables.node)
      messageExpression: '"the agent of " + variables.node + " may not write an Event about another node"'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-own-incidents
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["gpuwitness.io"]
        apiVersions: ["*"]
        resources: [gpuincidents]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
    # A name is the node's, cut to 200 letters, and then ten hex digits.
    - name: stem
      expression: 'object.metadata.name.matches("-[0-9a-f]{10}$") ? object.metadata.name.substring(0, size(object.metadata.name) - 11) : ""'
    - name: ownStem
      expression: 'size(variables.node) > 200 ? variables.node.substring(0, 200) : variables.node'
  validations:
    - expression: '[dyn(object), dyn(oldObject)].all(incident, incident == null || incident.spec.node == variables.node)'
      messageExpression: '"the agent of " + variables.node + " may not write an incident of another node"'
      reason: Forbidden
    - expression: variables.ownStem.startsWith(variables.stem) && variables.ownStem.substring(size(variables.stem)).matches("^[-.]*$")
      messageExpression: '"the agent of " + variables.node + " may name an incident only after that node"'
      reason: Forbidden
    # An annotation is an order to the controller. The API server itself keeps such a write from the status.
    - expression: >-
        ["annotations", "labels", "finalizers", "ownerReferences"].all(field,
          oldObject == null ? !dyn(object).metadata[?field].hasValue() : dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])
      message: the agent may write only an incident's spec
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-own-leases
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["coordination.k8s.io"]
        apiVersions: [v1]
        resources: [leases]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
    - name: versions
      expression: '[dyn(object), dyn(oldObject)].filter(lease, lease != null)'
  validations:
    - expression: >-
        variables.versions.all(lease,
          lease.metadata.name.startsWith("gpuwitness-remedy-") && lease.?spec.?holderIdentity.orValue("") == variables.node)
      messageExpression: '"the agent of " + variables.node + " may write only slots of the budget, for that node"'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-evictions
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness"
  variables:
    # The API server vouches for this, in a token that is bound to a pod.
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("(no node)")
  validations:
    - expression: >-
        variables.node != "(no node)" && dyn(object).?deleteOptions.?preconditions.?uid.hasValue() &&
        dyn(object).deleteOptions.all(option, option in ["preconditions", "dryRun"])
      message: the agent may evict a pod only by its UID, and with its whole grace period
      reason: Forbidden
---
# These policies narrow what RBAC grants the agent. They grant nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-own-node
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-own-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-own-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-own-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-own-job-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-own-job-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-own-events
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-own-events
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-own-incidents
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-own-incidents
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-own-leases
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-own-leases
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: "gpuwitness"
---
# Admission sees the Eviction and not its pod, so it cannot tell the pod's node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-evictions
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-evictions
  validationActions: [Deny]
