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
