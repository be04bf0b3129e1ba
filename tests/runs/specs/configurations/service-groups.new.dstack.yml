type: service
port: "8000"
gateway: {project: research, name: edge}
https: auto
probes: [{type: http, until_ready: true}]
groups:
  - {name: router, replicas: 1, image: "example.com/router:1", router: {type: smg}}
  - name: prefill
    replicas: 1..4
    scaling: {metric: rps, target: 3, window: 5m}
    python: 3.12
    nvcc: true
    spot_policy: spot
    reservation: cr-0123
    commands: [serve --prefill]
  - {replicas: 2, docker: true, privileged: true, commands: [docker compose up]}
