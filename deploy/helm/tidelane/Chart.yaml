apiVersion: v2
name: tidelane
description: A GPU cluster scheduler that lends idle inference GPUs to training
version: 0.1.0
appVersion: "0.1.0"
# For match conditions, admission policies, and node names in service account tokens.
kubeVersion: ">=1.30.0-0"
