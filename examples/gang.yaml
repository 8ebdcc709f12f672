# hostler submit examples/gang.yaml
# It needs PyTorch, and two nodes that share a checkpoint root: see docs/cluster.md.
name: spirals-gang
command: [torchrun, resumable.py, --epochs, 20]
workdir: .  # relative to this file
nodes: 2
gpus: 1
cpus: 1
