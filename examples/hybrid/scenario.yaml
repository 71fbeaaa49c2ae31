# One own site and two clouds, for a day: tidelane simulate examples/hybrid
type: simulation
until: 1d
---
type: node
name: dgx
count: 2
gpu: H100:8
cache: 2TiB
labels: {site: lab}
---
type: pool
name: east                     # The cheaper cloud. It has no nodes to give in the afternoon.
provider: ec2
gpu: H100:8
nodes: 0..8
price: 4.0
labels: {site: east}
simulate:
  prepaid: [{nodes: 1}]
  shortages: [{at: 12h, lasts: 3h}]
---
type: pool
name: west
provider: ec2
gpu: H100:8
nodes: 0..8
price: 4.5
labels: {site: west}
---
type: dataset
name: video
size: 2TiB
sources: [{location: "s3://media/video", site: west, price: 0.12, speed: 500MiB}]
---
type: dataset
name: text
size: 100GiB
sources: [{location: "s3://corpora/text", site: east, price: 0.09, speed: 500MiB}]
---
type: dataset
name: records
size: 500GiB
sources: [{location: /data/records, site: lab}]
---
type: job
name: pretrain                 # It fills the own site.
gpu: 8
nodes: 2
within: site
data: [text]
simulate: {duration: 6h}
---
type: job
name: sweep                    # One takes the prepaid node, and the others rent in the east.
gpu: 8
array: 1..3
checkpoints: s3://runs/checkpoints   # So they can come home when the own site has room.
data: [text]
simulate: {submit: 1h, duration: 16h}
---
type: job
name: captions                 # The west is dearer, but its data is there.
gpu: 8
data: [video]
simulate: {submit: 2h, duration: 3h}
---
type: job
name: audit                    # It is bound to the own site, and waits for it.
gpu: 4
data: [records]
simulate: {submit: 3h, duration: 15m}
---
type: job
name: eval                     # It comes in the shortage.
gpu: 8
data: [text]
simulate: {submit: 13h, duration: 1h}
