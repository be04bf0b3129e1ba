type: task
image: registry.example.com/train:1
registry_auth: {username: robot, password: "${{ secrets.registry }}"}
entrypoint: /bin/sh -c
privileged: true
single_branch: false
home_dir: /home/robot
setup: [echo hello]
env: {EPOCHS: 3, RATE: 0.5, lower.case: text, HF_TOKEN: {key: HF_TOKEN}}
ports: [{local_port: 80, container_port: 8000}, {container_port: 9000}]
repos:
  - {url: "https://example.com/model.git", branch: main, hash: abc123, path: /model, if_exists: skip}
files: [{local_path: ./data, path: ~/data}]
volumes:
  - {name: [data-east, data-west], path: /data}
  - {instance_path: /scratch, path: /scratch, optional: true}
resources:
  cpu: {arch: X86, count: {min: 2, max: 16}}
  memory: {min: 8GB, max: 64}
  gpu:
    vendor: NVIDIA
    name: L4
    count: ..4
    memory: {min: 16GB}
    total_memory: 48GB..
    compute_capability: 7.5
  disk: {size: 100GB..2TB}
backends: [aws, gcp]
regions: [eu-west-1]
availability_zones: [eu-west-1a]
instance_types: [g6.xlarge]
reservation: cr-0123
spot_policy: auto
retry: {on_events: [no-capacity, interruption, error], duration: 1d}
max_duration: 600
stop_duration: 10s
max_price: 2.5
creation_policy: reuse
idle_duration: 1w
utilization_policy: {min_gpu_utilization: 10, time_window: 30m}
startup_order: master-first
stop_criteria: master-done
schedule: {cron: ["0 0 * * *", "*/15 9-17 * * 0"]}
tags: {team: vision, cost-centre: "42"}
