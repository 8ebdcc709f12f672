# hostler submit examples/train.yaml
# It needs PyTorch in the `python` on your PATH: make torch
name: spirals
command: [python, train.py, --epochs, 20]
workdir: .  # relative to this file
cpus: 1
memory: 2GiB
time_limit: 10m
