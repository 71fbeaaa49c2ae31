# Two sites, a service with a daily tide, and more training than fits.
# Play it with: tidelane simulate examples/two-days --compare
type: node
name: east
count: 2
gpu: H100:8
labels: {site: east}
---
type: node
name: west
count: 2
gpu: H100:8
labels: {site: west}
---
type: service
name: chat
gpu: 1
gpu_memory: 40GiB
replicas: 2..32
offload: vllm
simulate: {traffic: traffic.csv, peak_replicas: 14}
---
type: job
name: pretrain
gpu: 8
nodes: 2
offload: torch
simulate: {duration: 30h}
---
type: job
name: sweep
gpu: 1
array: 120
offload: torch
simulate: {duration: 8h}
---
type: simulation
until: 2d
warm_up: 1h
