type: task
python: "3.14"
dstack: true
groups:
  - name: head
    commands: [ray start --head]
    ports: [8265]
  - nodes: 4
    resources: {cpu: 8, gpu: "tpu:tpu-v5litepod-8", disk: null}
    commands: [ray start]
backends: [aws, crusoe, daytona, jarvislabs, lium, seeweb, slurm]
fleets: [{name: training}, {project: research, name: shared}]
instances:
  - training-0
  - name: training-1
  - hostname: 10.0.0.5
  - {fleet: research/shared, instance: 2}
  - {fleet: {name: training}, instance: 0}
backend_options:
  - {type: vastai, offer_order: price, min_reliability: 0.95, min_score: 100}
