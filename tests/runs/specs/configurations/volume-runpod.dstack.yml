type: volume
backend: runpod
region: EU-SE-1
volume_id: abc123
auto_cleanup_duration: off
