type: job
name: finetune
run: python finetune.py HuggingFaceTB/SmolLM2-135M-Instruct
gpu: 1
gpu_memory: 6GiB
offload: torch
