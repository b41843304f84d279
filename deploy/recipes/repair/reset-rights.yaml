# What reset-job.yaml needs to pause the GPU Operator's pods. In another namespace, change it in all three places.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuwitness-reset, namespace: gpuwitness}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuwitness-reset}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuwitness-reset}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuwitness-reset}
subjects:
  - {kind: ServiceAccount, name: gpuwitness-reset, namespace: gpuwitness}
---
# The pod runs on the failed node, which can read its token. From Kubernetes 1.30, this holds it to that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuwitness-reset}
spec: {policyName: gpuwitness-reset, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuwitness-reset}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - {name: is-the-job, expression: 'request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness-reset"'}
  validations:
    - expression: oldObject.metadata.name == request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
      message: the Job may act only on the node where it runs
      reason: Forbidden
    - expression: >-
        object.spec == oldObject.spec &&
        ["annotations", "finalizers", "ownerReferences"].all(field, dyn(object).metadata[?field] == dyn(oldObject).metadata[?field]) &&
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
          key.startsWith("nvidia.com/gpu.deploy.") || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
      message: the Job may change only the labels nvidia.com/gpu.deploy.*
      reason: Forbidden
