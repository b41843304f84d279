# The controller, without repair, on top of gpuwitness.yaml and crds.yaml: see docs/install.md.
# Rendered from the chart by render.sh, so change the chart instead.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuwitness-controller
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuwitness-controller
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuwitness-controller
      app.kubernetes.io/instance: "gpuwitness"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpuwitness
        app.kubernetes.io/name: gpuwitness-controller
    spec:
      serviceAccountName: gpuwitness-controller
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: controller
          image: gpuwitness:0.2.0
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/gpuwitness-controller]
          args:
            - --namespace=gpuwitness
            - --pod-name=$(POD_NAME)
            - --metrics-listen=:8080
            - --health-listen=:8081
            - --keep-for=2160h
            - --keep-incidents=10000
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
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwitness-controller
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
rules:
  # Keep the incidents within bounds, and note in each when its node is gone.
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents]
    verbs: [get, list, watch, delete]
  - apiGroups: [gpuwitness.io]
    resources: [gpuincidents/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwitness-controller
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwitness-controller
subjects:
  - kind: ServiceAccount
    name: gpuwitness-controller
    namespace: "gpuwitness"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwitness-controller
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
rules:
  # Elect a leader. RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuwitness-controller]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuwitness-controller
  namespace: "gpuwitness"
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuwitness-controller
subjects:
  - kind: ServiceAccount
    name: gpuwitness-controller
    namespace: "gpuwitness"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwitness-gangs
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
rules:
  # Mark a gang's pods, and end them by their deadline. The policy gang-pods allows no more.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # After a fault, find out whose the pod is, and whether that owner restarts the others itself.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwitness-gangs
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwitness-gangs
subjects:
  - kind: ServiceAccount
    name: gpuwitness-controller
    namespace: "gpuwitness"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-gang-pods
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
        resources: [pods, pods/status]
        operations: [UPDATE]
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == "system:serviceaccount:gpuwitness:gpuwitness-controller"
  variables:
    - name: conditions
      expression: '["gpuwitness.io/GPUFault", "gpuwitness.io/GangPeer", "gpuwitness.io/GangRestart"]'
  validations:
    - expression: >-
        oldObject.?metadata.?annotations[?"gpuwitness.io/on-fault"].orValue("").trim().lowerAscii() == "restart-gang"
      message: the controller may change only a pod that asks for restart-gang
      reason: Forbidden
    - expression: >-
        [dyn(object).metadata, dyn(oldObject).metadata].all(part, part.all(field, field in ["managedFields","resourceVersion","generation"] ||
          dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])) &&
        (request.?subResource.orValue("") == "status" ?
        [dyn(object).status, dyn(oldObject).status].all(part, part.all(field, field in ["conditions"] ||
          dyn(object).status[?field] == dyn(oldObject).status[?field])) &&
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)) :
        [dyn(object).spec, dyn(oldObject).spec].all(part, part.all(field, field in ["activeDeadlineSeconds"] ||
          dyn(object).spec[?field] == dyn(oldObject).spec[?field])))
      message: the controller may change nothing in a pod but spec.activeDeadlineSeconds and the conditions of a gang
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-gang-claims
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status]
        operations: [CREATE, UPDATE]
  # One pod of a gang can end the rest. So only somebody who could delete them anyway may
  # put a pod into a gang, and only such a one or an agent may signal for it.
  matchConditions:
    - name: is-in-a-gang
      expression: >-
        object.?metadata.?annotations[?"gpuwitness.io/on-fault"].orValue("").trim().lowerAscii() == "restart-gang"
    # The API server converts a pod three more times for a policy that matches, so kubelets' reports must not.
    - name: may-join-or-signal
      expression: >-
        oldObject == null ||
        object.metadata.?annotations != oldObject.metadata.?annotations ||
        object.metadata.?ownerReferences != oldObject.metadata.?ownerReferences ||
        !(object.status.?conditions.orValue([]).filter(c, c.type == "gpuwitness.io/GangFault") ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type == "gpuwitness.io/GangFault"))
  variables:
    - name: isNew
      expression: >-
        oldObject == null || !(oldObject.?metadata.?annotations[?"gpuwitness.io/on-fault"].orValue("").trim().lowerAscii() == "restart-gang")
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([])
    - name: mayDelete
      expression: authorizer.group("").resource("pods").namespace(request.namespace).check("delete").allowed()
  validations:
    - expression: >-
        !variables.isNew && (variables.owners == [] || variables.owners == oldObject.metadata.?ownerReferences.orValue([])) ||
        variables.mayDelete
      message: only somebody who may delete the namespace's pods may put a pod into a gang
      reason: Forbidden
    - expression: >-
        variables.isNew ||
        object.status.?conditions.orValue([]).filter(c, c.type == "gpuwitness.io/GangFault") ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type == "gpuwitness.io/GangFault") ||
        authorizer.group("").resource("pods").subresource("status").check("patch").allowed() || variables.mayDelete
      message: only the agent may write the condition gpuwitness.io/GangFault
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwitness-gang-jobs
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["batch"]
        apiVersions: [v1]
        resources: [jobs]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: joins-a-jobset
      expression: >-
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "JobSet" &&
          (oldObject == null || !oldObject.metadata.?ownerReferences.orValue([]).exists(old, old.uid == owner.uid))) &&
        object.spec.template.?metadata.?annotations[?"gpuwitness.io/on-fault"].orValue("").trim().lowerAscii() == "restart-gang"
  validations:
    - expression: authorizer.group("batch").resource("jobs").namespace(request.namespace).check("delete").allowed()
      message: only somebody who may delete the namespace's Jobs may put a Job into a gang
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-gang-pods
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-gang-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-gang-claims
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-gang-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwitness-gang-jobs
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness-controller
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: gpuwitness-gang-jobs
  validationActions: [Deny]
