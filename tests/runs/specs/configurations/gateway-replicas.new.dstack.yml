type: gateway
backend: gcp
region: europe-west4
replicas: 2
load_balancer: {type: alb}
certificate: {type: gcp-cm, name: edge}
