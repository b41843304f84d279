# What karpenter-job.yaml needs. In another namespace, change it in all three places.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuwitness-replace, namespace: gpuwitness}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuwitness-replace}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuwitness-replace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuwitness-replace}
subjects:
  - {kind: ServiceAccount, name: gpuwitness-replace, namespace: gpuwitness}
---
# The pod runs on the failed node, which can read its token. From Kubernetes 1.30, this holds it to that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuwitness-replace}
spec: {policyName: gpuwitness-replace, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuwitness-replace}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [DELETE]}
  matchConditions:
    - {name: is-the-job, expression: 'request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness-replace"'}
  validations:
    - expression: oldObject.metadata.name == request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
      message: the Job may act only on the node where it runs
      reason: Forbidden
