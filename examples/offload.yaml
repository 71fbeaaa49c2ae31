# A service and a job that each want a whole GPU, and take turns in its memory. It needs PyTorch.
# Apply it with: tidelane apply -f examples/offload.yaml
type: service
name: letters
run: python torch_serve.py
gpu: 1
replicas: 0..1
health: /health
offload: torch
idle_timeout: 10s
---
type: job
name: counting
run: python torch_train.py --checkpoint "${TMPDIR:-/tmp}/$TIDELANE_JOB.pt"
gpu: 1
