type: dev-environment
inactivity_duration: off
max_duration: off
resources: {gpu: tt}
