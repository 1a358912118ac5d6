apiVersion: v2
name: noetl
description: Streaming pipelines from short playbooks
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
