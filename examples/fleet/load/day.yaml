type: simulation
until: 1d
---
type: service
name: chat
gpu: 1
replicas: 1..32
simulate: {traffic: traffic.csv, peak_replicas: 22}
---
type: job
name: finetune
queue: research
gpu: 8
simulate: {duration: 6h}
