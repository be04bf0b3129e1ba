type: task
name: train
python: 3.10
nvcc: true
user: 1000:staff
shell: bash
working_dir: /work
priority: 70
nodes: 2
env:
  - EPOCHS=3
  - FLAGS=--rate=0.1
  - GREETING=grüß dich
  - EMPTY=
  - HF_TOKEN
commands:
  - pip install -r requirements.txt
  - |
    python train.py \
      --epochs $EPOCHS
ports: [6006, "8080:8000", "*:9000"]
repos: ["git@example.com:team/model.git:~/model"]
files: [~/.netrc, "data:/data", 'C:\keys:/keys']
volumes: ["checkpoints:/checkpoints/", "/mnt//cache:/root/.cache"]
resources:
  cpu: arm:4..
  memory: 512MB..1TB
  shm_size: 16GB
  gpu: nvidia:A100,H100:40GB..80GB:2..8
  disk: 200GB
retry: true
max_duration: 2h
stop_duration: off
idle_duration: off
schedule:
  cron: 30 2 * * mon-fri
fleets: [training, research/shared]
