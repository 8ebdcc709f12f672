# hostler run examples/pipeline/pipeline.yaml
# The steps pass files on through $HOSTLER_PIPELINE_DIR. They need nothing but Python.
name: spirals
workdir: .

steps:
  prepare:
    command: python3 prepare.py
    array: 0-3

  train:
    after: prepare
    preempt: requeue
    roles:
      trainer:
        command: python3 train.py
        gpus: 1
      reader:
        command: python3 read.py
        count: 2

  evaluate:
    after: train
    command: python3 evaluate.py --at-least 0.9

  serve:
    after: evaluate
    command: python3 serve.py
    replicas: 2
    health: /health
