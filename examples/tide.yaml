# A service and a job that share one GPU: 40GiB + 30GiB fit on an H100, so a request only pauses
# the job. Apply it with: tidelane apply -f examples/tide.yaml
type: service
name: chat
run: python serve.py
gpu: 1
gpu_memory: 40GiB
replicas: 1..4
health: /health
---
type: job
name: finetune
run: python train.py --checkpoint "${TMPDIR:-/tmp}/$TIDELANE_JOB.npz"
gpu: 1
gpu_memory: 30GiB
