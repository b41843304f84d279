apiVersion: v2
name: gpuwitness
description: Ties NVIDIA GPU faults to the containers they hit
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
keywords: [gpu, nvidia, xid, health, probe]
