type: task
name: hello

env:
  - GREETING=Hello from dstackd

commands:
  - echo "$GREETING"
  - echo "This is run $DSTACK_RUN_NAME on $(uname -n), with $(nproc) CPU(s) and $DSTACK_GPUS_NUM GPU(s)."
  - for step in 1 2 3; do echo "step $step of 3"; sleep 0.3; done
