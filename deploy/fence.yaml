# Keeps pods that request no GPU from tolerating the GPU nodes' taint. It only
# warns until the last line of the first binding says Deny. Needs Kubernetes 1.30.
# docs/diagnose.md has the guide.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-fence
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          # Change these if the agent or the GPU Operator is elsewhere.
          values: [kube-system, gpuwitness, gpu-operator, nvidia-gpu-operator]
        - key: gpuwitness.io/fence
          operator: NotIn
          values: [exempt]

  # Anyone can write an owner reference or an annotation, so each counts only from
  # the one user who writes it in earnest.
  matchConditions:
    - name: not-a-daemonset-pod
      expression: >-
        !(request.userInfo.username in ['system:serviceaccount:kube-system:daemon-set-controller', 'system:kube-controller-manager']
          && object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet' && owner.apiVersion == 'apps/v1'))
    - name: not-a-mirror-pod
      expression: >-
        !('system:nodes' in request.userInfo.groups && 'kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))

  variables:
    # If your GPU nodes' taint has a key of its own, add it here.
    - name: taintKeys
      expression: "['nvidia.com/gpu']"

    # What is under nvidia.com/ and is no GPU: network devices, and measures of one GPU.
    - name: notAGPU
      expression: >-
        '(?i)^nvidia[.]com/(v?gpu[-_.]?(mem|core)|priority$|.*(hostdev|host_dev|rdma|roce|sriov|mlnx|mellanox|infiniband|nvswitch|imex)|bf_|ib([-_0-9]|$))'

    - name: pod
      expression: >-
        request.kind.kind == 'Pod' ? dyn(object).spec
        : request.kind.kind == 'CronJob' ? dyn(object).spec.jobTemplate.spec.template.spec
        : dyn(object).spec.template.spec

    # The API server insists on a limit for each such request.
    - name: requestsGPU
      expression: >-
        size(variables.pod.?resourceClaims.orValue([])) > 0
        || (variables.pod.containers + variables.pod.?initContainers.orValue([])).exists(c,
          has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(name,
            (name.startsWith('nvidia.com/') && !name.matches(variables.notAGPU)
              || name.startsWith('deviceclass.resource.kubernetes.io/') || name == 'volcano.sh/vgpu-number')
            && quantity(string(c.resources.limits[name])).isGreaterThan(quantity('0'))))

    # A pod keeps the tolerations that it has, so that it can still be labelled,
    # adopted and rid of its finalizers.
    - name: kept
      expression: >-
        request.kind.kind == 'Pod' && oldObject != null ? dyn(oldObject).spec.?tolerations.orValue([]) : []

    - name: refused
      expression: >-
        variables.pod.?tolerations.orValue([]).filter(t,
          (t.?key.orValue('') == ''
            ? t.?effect.orValue('') in ['', 'NoSchedule']
            : t.?effect.orValue('') != 'PreferNoSchedule'
              && (t.key in variables.taintKeys || t.key.startsWith('nvidia.com/') && !t.key.matches(variables.notAGPU)))
          && !variables.kept.exists(k, k.?key == t.?key && k.?operator == t.?operator && k.?value == t.?value && k.?effect == t.?effect))

  validations:
    - expression: size(variables.refused) == 0 || variables.requestsGPU
      reason: Forbidden
      messageExpression: >-
        'the pod requests no GPU, but tolerates '
        + (variables.refused[0].?key.orValue('') == '' ? 'every taint' : 'the taint ' + string(variables.refused[0].key))
        + ', and so may take the CPU and memory of a GPU node. Remove the toleration, or request a GPU (a limit of 0 is no request).'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-fence
spec:
  policyName: gpuwitness-fence
  matchResources:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  # To enforce: [Deny, Audit]
  validationActions: [Warn, Audit]
---
# Nobody sees the warning on a pod that a controller makes, so this one warns whoever
# applies the workload. Leave it at Warn: a webhook may add the GPU to the pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-fence-workloads
spec:
  policyName: gpuwitness-fence
  matchResources:
    excludeResourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  validationActions: [Warn]
