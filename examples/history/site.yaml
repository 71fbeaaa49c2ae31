# A made-up site. Put your own hardware, services and files in its place.
type: node
name: gpu
count: 2
gpu: H100:8
---
type: service
name: chat
gpu: 1
gpu_memory: 40GiB
replicas: 1..8
concurrency: 8
offload: vllm
simulate: {traffic: made-up-traffic.csv, demand: chat, start: 3m}
---
type: service
name: coder
gpu: 1
gpu_memory: 40GiB
replicas: 1..8
concurrency: 8
offload: vllm
simulate: {traffic: made-up-traffic.csv, demand: coder, start: 3m}
---
type: simulation
until: 1d
warm_up: 1h
jobs: made-up-sacct.txt
job_defaults:
  offload: torch
  simulate: {start: 2m, checkpoint_every: 1h, step: 2s}
