type: node
name: dgx
count: 2
gpu: H100:8
labels: {site: lab}
---
type: pool
name: burst
provider: ec2
nodes: 0..2
price: 6.88
online_only: true
gpu: H100:8
region: us-east-1
instance_type: p5.48xlarge
image: ami-0123456789abcdef0
---
type: queue
name: research
limit: 16
