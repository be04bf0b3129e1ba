type: volume
backend: kubernetes
claim_name: datasets
storage_class_name: fast
access_modes: [ReadOnlyMany]
read_only: true
