type: dev-environment
ide: windsurf
version: 1.2.3@0a1b2c
docker: true
init: [make setup]
ports: [8888]
inactivity_duration: 2h
repos: [{local_path: ..}]
resources: {cpu: 2..4, gpu: {name: [MI300X], vendor: amd}}
