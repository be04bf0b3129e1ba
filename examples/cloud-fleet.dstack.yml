type: fleet
name: pool
nodes: 0..4         # No machine until a run needs one, and never more than four.
spot_policy: auto   # Runs may ask for either kind.
max_price: 5
idle_duration: 10m
