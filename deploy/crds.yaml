# The definition of GPUIncident. Deleting it deletes every incident.
# Rendered from the chart by render.sh, so change the chart instead.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuincidents.gpuwitness.io
  labels:
    app.kubernetes.io/instance: gpuwitness
    app.kubernetes.io/name: gpuwitness
    app.kubernetes.io/version: 0.2.0
spec:
  group: gpuwitness.io
  scope: Cluster
  names: {kind: GPUIncident, listKind: GPUIncidentList, plural: gpuincidents, singular: gpuincident}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      # It takes effect from Kubernetes 1.31.
      selectableFields:
        - jsonPath: .spec.node
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: Device, type: string, jsonPath: .spec.device.name}
        - {name: Cause, type: string, jsonPath: .spec.cause}
        - {name: State, type: string, jsonPath: .spec.state}
        - {name: Began, type: date, jsonPath: .spec.since}
        - {name: Ended, type: date, jsonPath: .spec.until}
        - {name: Node-Gone, type: date, jsonPath: .status.nodeGone}
        - {name: Hit, type: integer, jsonPath: .spec.hitCount}
        - {name: First-Hit, type: string, jsonPath: ".spec.hit[0].pod"}
        - {name: Repair, type: string, jsonPath: .status.repair.step}
        - {name: Stuck, type: boolean, jsonPath: .status.repair.stuck}
        - {name: Action, type: string, jsonPath: .spec.action, priority: 1}
        - {name: Serial, type: string, jsonPath: .spec.device.serial, priority: 1}
        - {name: Next, type: string, jsonPath: .status.repair.next, priority: 1}
      schema:
        openAPIV3Schema:
          description: >-
            One fault or lasting problem of a node's GPUs or their network. It outlives the node.
            The annotation gpuwitness.io/repair gives its repair an order: pause, retest or return.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              description: What the node's agent saw.
              type: object
              required: [node, device, cause, layer, state, action, since, hitCount]
              properties:
                node:
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: an incident cannot move to another node}
                nodeUID: {type: string, maxLength: 128, description: Tells the node from a later one of the same name.}
                id: {type: string, maxLength: 128, description: "The fault's ID in `gpuwitness incidents`."}
                code: {type: string, maxLength: 128, description: "The code of a problem, which has no ID."}
                device:
                  description: What broke.
                  type: object
                  required: [kind, name]
                  properties:
                    kind: {type: string, maxLength: 32, description: "gpu, nvswitch, nic or node."}
                    name: {type: string, maxLength: 256}
                    uuid: {type: string, maxLength: 128}
                    index: {type: integer, minimum: 0, maximum: 65535}
                    pci: {type: string, maxLength: 64}
                    serial: {type: string, maxLength: 128}
                    model: {type: string, maxLength: 256}
                cause: {type: string, maxLength: 256}
                message: {type: string, maxLength: 1024}
                layer: {type: string, maxLength: 32}
                state: {type: string, maxLength: 32, description: "What it made of the device, such as degraded or failed."}
                action: {type: string, maxLength: 32, description: "What mends it, such as reset-gpu."}
                since: {type: string, format: date-time}
                until: {type: string, format: date-time, description: When the device was found well again.}
                hit:
                  description: The first of the containers that lost their work, or that a problem touched.
                  type: array
                  maxItems: 32
                  items:
                    type: object
                    required: [namespace, pod]
                    properties:
                      namespace: {type: string, maxLength: 63}
                      pod: {type: string, maxLength: 253}
                      uid: {type: string, maxLength: 128}
                      container: {type: string, maxLength: 63}
                      owner: {type: string, maxLength: 320}
                      role: {type: string, maxLength: 32}
                hitCount: {type: integer, minimum: 0, maximum: 2147483647}
                evidence: {type: string, maxLength: 8192, description: "What a vendor asks for, in Markdown."}
                progress:
                  description: The agent's side of a repair.
                  type: object
                  properties:
                    seen: {type: string, maxLength: 63, description: The step that the rest answers.}
                    drained: {type: boolean, description: No pod holds the GPU.}
                    nodeDrained: {type: boolean, description: No pod holds any GPU of the node.}
                    released: {type: boolean, description: The agent has let go of the driver.}
                    shortfall: {type: string, maxLength: 1024, description: Why a GPU that answers again is not well.}
                    replacedBy: {type: string, maxLength: 128, description: The UUID of the GPU that has taken its slot.}
            status:
              description: What the controller has done about it.
              type: object
              properties:
                nodeGone: {type: string, format: date-time, description: When the node was found deleted.}
                repair:
                  type: object
                  properties:
                    step: {type: string, maxLength: 63}
                    since: {type: string, format: date-time, description: When the step began.}
                    deadline: {type: string, format: date-time, description: When the step will count as stuck.}
                    message: {type: string, maxLength: 1024}
                    next: {type: string, maxLength: 1024, description: "What follows, or what a person must do."}
                    stuck: {type: boolean, description: It needs a person. The GPU stays isolated.}
                    paused: {type: boolean}
                    escalated: {type: boolean, description: "The GPU is due for replacement, since its repair failed or did not last."}
                    heard: {type: boolean, description: "The agent has answered at Verifying, and the deadline counts from then."}
                    generation: {type: integer, format: int64, description: The object's when the step began.}
                    isolatesNode: {type: boolean, description: "The whole node is tainted, and not only the GPU."}
                    serial: {type: integer, minimum: 0, description: Counts the steps taken.}
                    job: {type: string, maxLength: 63, description: "The step's Job, in the controller's namespace."}
                    bootID: {type: string, maxLength: 128}
                    tried: {type: string, maxLength: 63, description: The last step that should have mended the GPU.}
                    leftAt: {type: string, maxLength: 63, description: "The step at which it lost its Node or its slot, and will go on."}
