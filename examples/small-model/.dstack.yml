type: service
name: small-model

commands:
  - python3 -m venv server
  - server/bin/pip install --quiet --no-compile --only-binary ':all:' 'mlx[cpu]==0.32.*' 'mlx-lm==0.32.*'
  - server/bin/mlx_lm.server --model HuggingFaceTB/SmolLM2-135M-Instruct --port $DSTACKD_PORT
port: 8000
model: HuggingFaceTB/SmolLM2-135M-Instruct

resources:
  cpu: 1..
  memory: 1GB..
  disk: 1GB..
