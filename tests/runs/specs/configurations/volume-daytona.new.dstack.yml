type: volume
backend: daytona
volume_id: abc123
