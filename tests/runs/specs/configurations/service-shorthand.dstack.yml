type: service
name: chat
commands: [python -m server]
port: 8000
model: team/chat-8b
gateway: research/edge
replicas: ..4
scaling: {metric: rps, target: 10}
repos: [".:/app"]
resources: {gpu: 24GB}
