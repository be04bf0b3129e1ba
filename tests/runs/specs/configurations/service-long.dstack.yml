type: service
image: example.com/inference:2
port: {local_port: 8080, container_port: 80}
model: {type: chat, format: tgi, name: chat, chat_template: "{{ messages }}", eos_token: </s>}
gateway: false
https: false
auth: false
strip_prefix: false
replicas: {min: 1, max: 3}
scaling: {metric: rps, target: 2.5, scale_up_delay: 30s, scale_down_delay: 1h}
rate_limits:
  - {rps: 0.5}
  - {prefix: /api/, key: {type: header, header: X-Api-Key}, rps: 10, burst: 20}
  - {prefix: /login, key: {type: ip_address}, rps: 1}
probes:
  - {type: http}
  - type: http
    url: /v1/ping?deep=1
    method: post
    headers: [{name: Content-Type, value: application/json}]
    body: "{}"
    timeout: 5s
    interval: 1m
    ready_after: 3
