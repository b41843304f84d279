# Probe injection, for Kubernetes 1.36 and later: see docs/probe.md.
# Rendered from the chart by render.sh, so change the chart instead.
---
# Adds the probe to each GPU container that has no liveness probe of its own.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: gpuwitness-probe
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  # A pod without the probe is better than no pod.
  failurePolicy: Ignore
  # A webhook, which runs later, may be what gives the pod its GPU.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  matchConditions:
    # Either the pod is wired already, or a second use of a name would be invalid.
    - name: names-are-free
      expression: >-
        !object.spec.?volumes.orValue([]).exists(v, v.name == "gpuwitness") &&
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c, c.name == "install-gpuwitness-probe")
    - name: runs-on-linux
      expression: object.spec.?os.?name.orValue("linux") == "linux"
    # A mirror pod only describes what a kubelet runs.
    - name: is-no-mirror
      expression: '!("kubernetes.io/config.mirror" in object.metadata.?annotations.orValue({}))'
  variables:
    # Of init containers, only sidecars may have probes.
    - name: containers
      expression: >-
        object.spec.containers.transformList(i, c,
          {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)}) +
        object.spec.?initContainers.orValue([]).transformList(i, c, c.?restartPolicy.orValue("") == "Always",
          {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)})
    # KAI gives a fraction of a GPU to the container that the pod names, or else to its first.
    - name: fractionHolder
      expression: >-
        ["gpu-fraction", "gpu-memory"].exists(key, key in object.metadata.?annotations.orValue({})) ?
        object.metadata.annotations[?"gpu-fraction-container-name"].orValue(object.spec.containers[0].name) : ""
    # An extended resource always has a limit, so requests need no look.
    - name: gpuContainers
      expression: >-
        variables.containers.filter(c,
          size(c.spec.?resources.?claims.orValue([])) > 0 ||
          c.spec.name == variables.fractionHolder ||
          c.spec.?resources.?limits.orValue({}).exists(name,
            name.matches("^(nvidia\\.com/.+|volcano\\.sh/vgpu-number|deviceclass\\.resource\\.kubernetes\\.io/(gpu|mig)\\.nvidia\\.com)$") &&
            !name.matches("^((?i)nvidia\\.com/(v?gpu[-_.]?(mem|core).*|priority|bf_.*|ib([-_0-9].*)?))$") &&
            !name.matches("^((?i)nvidia\\.com/.*(host_?dev|rdma|roce|sriov|mlnx|mellanox|infiniband|nvswitch|imex).*)$") &&
            string(c.spec.resources.limits[name]) != "0"))
    - name: targets
      expression: >-
        variables.gpuContainers.filter(c, !has(c.spec.livenessProbe) &&
          !c.spec.?volumeMounts.orValue([]).exists(m, m.mountPath.matches("^/*gpuwitness(/|$)")) &&
          !c.spec.?volumeDevices.orValue([]).exists(d, d.devicePath.matches("^/*gpuwitness(/|$)")))
    # A runtime class may be a sandbox, which hides the mounts that tell the probe who it is.
    - name: sandboxed
      expression: variables.targets.filter(c, has(object.spec.runtimeClassName))
    # The installer runs before all else. It has each request and limit that this container
    # has, and none larger, so the pod keeps its QoS class and passes the same quotas.
    - name: model
      expression: variables.targets[0].spec
    # It asks for little, since VPA cannot lower an init container's requests, and since the
    # kubelet may pin whole CPUs, and the workload after them, far from the GPU.
    - name: small
      expression: '{"cpu": "100m", "memory": "128Mi"}'
    - name: requests
      expression: >-
        variables.model.?resources.?requests.orValue({}).transformMap(name, amount,
          name in ["cpu", "memory", "ephemeral-storage"],
          name in variables.small && quantity(string(amount)).isGreaterThan(quantity(variables.small[name])) ?
          variables.small[name] : string(amount))
    - name: limits
      expression: >-
        variables.model.?resources.?limits.orValue({}).transformMap(name, amount,
          name in ["cpu", "memory", "ephemeral-storage"],
          name in variables.small && quantity(string(amount)).isGreaterThan(quantity(variables.small[name])) ?
          variables.small[name] : string(amount))
    # OpenShift has already given the workload a user from the namespace's range.
    - name: user
      expression: >-
        variables.model.?securityContext.?runAsUser.or(object.spec.?securityContext.?runAsUser).orValue(0)
    # The cluster autoscaler keeps a node for an emptyDir that is not listed here.
    - name: evictableKey
      expression: '"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"'
  mutations:
    # One patch, so that a failure leaves the pod as it was. The volume is in memory,
    # since the kubelet's own disk may be busy, or mounted noexec.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.targets) == 0 ? [] :
          variables.targets.filter(c, !has(c.spec.env)).map(c, JSONPatch{op: "add", path: c.path + "/env", value: []}) +
          variables.targets.filter(c, !c.spec.?env.orValue([]).exists(e, e.name == "GPUWITNESS_HOST")).map(c,
            JSONPatch{op: "add", path: c.path + "/env/-", value: Object.spec.containers.env{
              name: "GPUWITNESS_HOST", valueFrom: Object.spec.containers.env.valueFrom{
                fieldRef: Object.spec.containers.env.valueFrom.fieldRef{fieldPath: "status.hostIP"}}}}) +
          variables.sandboxed.filter(c, !c.spec.?env.orValue([]).exists(e, e.name == "GPUWITNESS_POD_UID")).map(c,
            JSONPatch{op: "add", path: c.path + "/env/-", value: Object.spec.containers.env{
              name: "GPUWITNESS_POD_UID", valueFrom: Object.spec.containers.env.valueFrom{
                fieldRef: Object.spec.containers.env.valueFrom.fieldRef{fieldPath: "metadata.uid"}}}}) +
          variables.sandboxed.filter(c, !c.spec.?env.orValue([]).exists(e, e.name == "GPUWITNESS_CONTAINER")).map(c,
            JSONPatch{op: "add", path: c.path + "/env/-", value: Object.spec.containers.env{
              name: "GPUWITNESS_CONTAINER", value: string(c.spec.name)}}) +
          variables.targets.filter(c, !has(c.spec.volumeMounts)).map(c, JSONPatch{op: "add", path: c.path + "/volumeMounts", value: []}) +
          variables.targets.map(c,
            JSONPatch{op: "add", path: c.path + "/volumeMounts/-", value: Object.spec.containers.volumeMounts{
              name: "gpuwitness", mountPath: "/gpuwitness", readOnly: true}}) +
          variables.targets.map(c,
            JSONPatch{op: "add", path: c.path + "/livenessProbe", value: Object.spec.containers.livenessProbe{
              exec: Object.spec.containers.livenessProbe.exec{command: ["/gpuwitness/gpuwitness-probe","live"]},
              periodSeconds: 5, timeoutSeconds: 600, failureThreshold: 3}}) +
          variables.targets.filter(c, !has(c.spec.readinessProbe)).map(c,
            JSONPatch{op: "add", path: c.path + "/readinessProbe", value: Object.spec.containers.readinessProbe{
              exec: Object.spec.containers.readinessProbe.exec{command: ["/gpuwitness/gpuwitness-probe","ready"]},
              periodSeconds: 5, timeoutSeconds: 600, failureThreshold: 3}}) +
          ["initContainers", "volumes"].filter(list, !(list in object.spec)).map(list,
            JSONPatch{op: "add", path: "/spec/" + list, value: []}) +
          (has(object.metadata.annotations) ? [] : [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}]) +
          [
            JSONPatch{op: "add", path: "/spec/initContainers/0", value: Object.spec.initContainers{
              name: "install-gpuwitness-probe",
              image: "gpuwitness:0.2.0",
              imagePullPolicy: "IfNotPresent",
              command: ["/usr/local/bin/gpuwitness-probe", "install", "/gpuwitness"],
              volumeMounts: [Object.spec.initContainers.volumeMounts{name: "gpuwitness", mountPath: "/gpuwitness"}],
              securityContext: Object.spec.initContainers.securityContext{
                runAsNonRoot: true,
                runAsUser: variables.user == 0 ? 65532 : variables.user,
                readOnlyRootFilesystem: true,
                allowPrivilegeEscalation: false,
                capabilities: Object.spec.initContainers.securityContext.capabilities{drop: ["ALL"]}}}},
            JSONPatch{op: "add", path: "/spec/initContainers/0/resources", value: {"requests": variables.requests, "limits": variables.limits}},
            JSONPatch{op: "add", path: "/spec/volumes/-", value: Object.spec.volumes{
              name: "gpuwitness", emptyDir: Object.spec.volumes.emptyDir{medium: "Memory"}}},
            JSONPatch{op: "add", path: "/metadata/annotations/" + jsonpatch.escapeKey(variables.evictableKey),
              value: object.metadata.?annotations[?variables.evictableKey].optMap(others, others + ",").orValue("") + "gpuwitness"}
          ] +
          (variables.model.?securityContext.?seccompProfile.?type.orValue("Unconfined") == "Unconfined" ? [] : [
            JSONPatch{op: "add", path: "/spec/initContainers/0/securityContext/seccompProfile", value: {"type": "RuntimeDefault"}}])
---
# Raises the installer's requests to a LimitRange's minimum, which would else refuse the pod.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: gpuwitness-probe-minimum
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Ignore
  # It may run before the policy above. A match condition that failed then would rule out the second run.
  reinvocationPolicy: IfNeeded
  paramKind: {apiVersion: v1, kind: LimitRange}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  variables:
    - name: installers
      expression: >-
        object.spec.?initContainers.orValue([]).transformList(i, c, c.name == "install-gpuwitness-probe",
          {"path": dyn("/spec/initContainers/" + string(i) + "/resources/"), "spec": dyn(c)})
    - name: minimums
      expression: params.spec.limits.filter(limit, limit.type == "Container" && has(limit.min)).map(limit, limit.min)
    - name: least
      expression: >-
        variables.minimums[0].transformMap(name, amount,
          name == "cpu" && string(amount).matches("^[0-9]+$") && object.spec.containers.exists(c,
            quantity(string(c.?resources.?requests.orValue({})[?"cpu"].orValue("0"))).isGreaterThan(quantity(string(amount)))) ?
          string(int(string(amount)) * 1000 + 1) + "m" :
          string(amount))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.installers) == 0 || size(variables.minimums) == 0 ? [] :
          variables.installers[0].spec.?resources.?requests.orValue({}).transformList(name, amount,
            name in variables.least && quantity(string(amount)).isLessThan(quantity(variables.least[name])),
            JSONPatch{op: "replace", path: variables.installers[0].path + "requests/" + jsonpatch.escapeKey(name),
              value: variables.least[name]})
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.installers) == 0 || size(variables.minimums) == 0 ? [] :
          variables.installers[0].spec.?resources.?limits.orValue({}).transformList(name, amount,
            name in variables.least && quantity(string(amount)).isLessThan(quantity(variables.least[name])),
            JSONPatch{op: "replace", path: variables.installers[0].path + "limits/" + jsonpatch.escapeKey(name),
              value: variables.least[name]})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-probe-namespaces
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-probe
  matchResources:
    # A pod's own label outranks its namespace's, and any value but "true" opts out.
    namespaceSelector:
      matchLabels:
        gpuwitness.io/inject: "true"
    objectSelector:
      matchExpressions:
        - {key: gpuwitness.io/inject, operator: DoesNotExist}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-probe-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-probe
  matchResources:
    objectSelector:
      matchLabels:
        gpuwitness.io/inject: "true"
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-probe-minimum-namespaces
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-probe-minimum
  # This is looked for in the pod's namespace. Where there is none, the pod is left as it is.
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
  matchResources:
    # A pod's own label outranks its namespace's, and any value but "true" opts out.
    namespaceSelector:
      matchLabels:
        gpuwitness.io/inject: "true"
    objectSelector:
      matchExpressions:
        - {key: gpuwitness.io/inject, operator: DoesNotExist}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-probe-minimum-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-probe-minimum
  # This is looked for in the pod's namespace. Where there is none, the pod is left as it is.
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
  matchResources:
    objectSelector:
      matchLabels:
        gpuwitness.io/inject: "true"
