type: volume
name: checkpoints
backend: aws
region: eu-west-1
availability_zone: eu-west-1a
size: 1TB
auto_cleanup_duration: 3d
tags: {team: vision}
