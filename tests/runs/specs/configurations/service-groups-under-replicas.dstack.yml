type: service
python: 3.12
port: "8080:8000"
model: {format: openai, name: chat, prefix: /openai/v1}
replicas:
  - {name: small, count: 2, commands: [serve --small], resources: {gpu: 1}}
  - {count: 0..2, commands: [serve --large], scaling: {metric: rps, target: 5}}
