type: fleet
name: rack
placement: cluster  # The hosts can reach each other, so a task may span several.
blocks: auto        # One for each GPU, so that jobs share a host.

ssh_config:
  user: ubuntu
  identity_file: ~/.ssh/id_ed25519
  hosts:
    - gpu-1.example.com
    - gpu-2.example.com
