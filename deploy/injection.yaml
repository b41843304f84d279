# Probe injection, for Kubernetes 1.36 and later: see docs/protect.md.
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
    app.kubernetes.io/version: 0.1.0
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
    # The installer runs before all else, and asks for what this container does.
    # So the pod's QoS class and effective request stay as they are, and it passes
    # any quota, LimitRange and Pod Security level that this container passes.
    - name: model
      expression: variables.targets[0].spec
    - name: requests
      expression: >-
        variables.model.?resources.?requests.orValue({}).transformMap(name, amount,
          name in ["cpu", "memory", "ephemeral-storage"], string(amount))
    - name: limits
      expression: >-
        variables.model.?resources.?limits.orValue({}).transformMap(name, amount,
          name in ["cpu", "memory", "ephemeral-storage"], string(amount))
    # The kubelet may pin a whole number of CPUs, and then holds the workload to
    # the installer's NUMA node, whichever its GPU is on. 1m less is never pinned.
    - name: wholeCPUs
      expression: >-
        "cpu" in variables.limits && variables.requests[?"cpu"].orValue("") == variables.limits["cpu"] &&
        variables.limits["cpu"].matches("^[0-9]+$") ? int(variables.limits["cpu"]) : 0
    # OpenShift has already given the workload a user from the namespace's range.
    - name: user
      expression: >-
        variables.model.?securityContext.?runAsUser.or(object.spec.?securityContext.?runAsUser).orValue(0)
    # The cluster autoscaler keeps a node for an emptyDir that is not listed here.
    - name: evictableKey
      expression: '"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"'
  mutations:
    # One patch, so that a failure leaves the pod as it was.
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
              periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 3}}) +
          variables.targets.filter(c, !has(c.spec.readinessProbe)).map(c,
            JSONPatch{op: "add", path: c.path + "/readinessProbe", value: Object.spec.containers.readinessProbe{
              exec: Object.spec.containers.readinessProbe.exec{command: ["/gpuwitness/gpuwitness-probe","ready"]},
              periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 3}}) +
          ["initContainers", "volumes"].filter(list, !(list in object.spec)).map(list,
            JSONPatch{op: "add", path: "/spec/" + list, value: []}) +
          (has(object.metadata.annotations) ? [] : [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}]) +
          [
            JSONPatch{op: "add", path: "/spec/initContainers/0", value: Object.spec.initContainers{
              name: "install-gpuwitness-probe",
              image: "gpuwitness:0.1.0",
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
            JSONPatch{op: "add", path: "/spec/volumes/-", value: Object.spec.volumes{name: "gpuwitness", emptyDir: Object.spec.volumes.emptyDir{}}},
            JSONPatch{op: "add", path: "/metadata/annotations/" + jsonpatch.escapeKey(variables.evictableKey),
              value: object.metadata.?annotations[?variables.evictableKey].optMap(others, others + ",").orValue("") + "gpuwitness"}
          ] +
          (variables.wholeCPUs < 2 ? [] : ["requests", "limits"].map(list,
            JSONPatch{op: "add", path: "/spec/initContainers/0/resources/" + list + "/cpu", value: string(variables.wholeCPUs * 1000 - 1) + "m"})) +
          (variables.model.?securityContext.?seccompProfile.?type.orValue("Unconfined") == "Unconfined" ? [] : [
            JSONPatch{op: "add", path: "/spec/initContainers/0/securityContext/seccompProfile", value: {"type": "RuntimeDefault"}}])
---
# A pod's own label outranks its namespace's, and any value but "true" opts out.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-probe-namespaces
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: gpuwitness-probe
  matchResources:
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
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: gpuwitness-probe
  matchResources:
    objectSelector:
      matchLabels:
        gpuwitness.io/inject: "true"
