type: fleet
name: rack
blocks: 2
env: [HTTP_PROXY=http://proxy.example.com:3128]
ssh_config:
  user: ubuntu
  port: 2222
  identity_file: ~/.ssh/rack
  ssh_key: {public: public half, private: private half}
  network: 10.0.0.0/24
  proxy_jump: {hostname: bastion.example.com, user: jump, identity_file: ~/.ssh/jump}
  hosts:
    - 10.0.0.5
    - hostname: gpu-2.example.com
      port: 22
      user: root
      identity_file: ~/.ssh/gpu-2
      ssh_key: {public: public half}
      internal_ip: 10.0.0.6
      blocks: auto
      proxy_jump:
        {hostname: 10.0.0.1, port: 22, user: jump, identity_file: ~/.ssh/jump, ssh_key: {public: public half}}
