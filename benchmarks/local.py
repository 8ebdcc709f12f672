"""A new cluster of like nodes with emulated GPUs on this machine, for one benchmark."""

import sys

from hostler.local import trial

HOSTLER = [sys.executable, "-m", "hostler.cli"]


def cluster(root, nodes, gpus, settings, cpus=None):
    machine = ["--emulate-gpus", str(gpus), "--cpus", str(cpus or 2 * gpus), "--memory", "64GiB"]
    return trial.cluster(root, {f"n{number}": machine for number in range(1, nodes + 1)}, settings)
