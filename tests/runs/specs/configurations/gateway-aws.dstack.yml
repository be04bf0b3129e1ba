type: gateway
name: edge
default: true
backend: aws
region: eu-west-1
instance_type: t3.small
domain: models.example.com
public_ip: false
certificate: {type: acm, arn: "arn:aws:acm:eu-west-1:1:certificate/1"}
tags: {team: platform}
