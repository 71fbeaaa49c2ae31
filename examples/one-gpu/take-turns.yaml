# The same service and job, changed so that they take turns in the GPU's memory.
type: service
name: chat
run: vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name chat --enable-sleep-mode --host 127.0.0.1 --port $PORT
gpu: 1
gpu_memory: 6GiB
health: /health
offload: vllm
models: [chat]
idle_timeout: 10s
deadline: 1m
replicas: 0..1
---
type: job
name: finetune
run: python finetune.py HuggingFaceTB/SmolLM2-135M-Instruct
gpu: 1
offload: torch
