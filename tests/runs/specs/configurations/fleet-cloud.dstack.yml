type: fleet
name: training
nodes: 0..4
placement: cluster
blocks: auto
resources: {gpu: "H100:8"}
backends: [aws]
regions: [us-east-1]
availability_zones: [us-east-1b]
instance_types: [p5.48xlarge]
reservation: cr-0123
spot_policy: on-demand
retry: {duration: 2h}
max_price: 40
idle_duration: 3d
tags: {team: vision}
