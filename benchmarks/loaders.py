"""Real processes that load data for emulated GPUs, on a live cluster with this machine's own cores."""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from local import cluster

GPUS, FINDS_WITHIN_S, SETTLE_S, MEASURE_S = 4, 30, 90, 30
STEPS, _START_S = 1_000_000, 10
_LOADER = [sys.executable, "-m", "hostler.loadgen.loader", "--steps", str(STEPS)]
_CORES = len(os.sched_getaffinity(0))
# It could use all of the machine's cores, and so could the burner, for nothing.
HUNGRY = [*_LOADER, f"--load-ms={30 * _CORES}", "--gpu-ms=30", f"--workers={2 * _CORES}"]
FRUGAL = [*_LOADER, "--load-ms=3", "--gpu-ms=50", "--workers=0"]
BURNER = [*_LOADER, "--load-ms=3", "--gpu-ms=50", "--workers=1", f"--burners={_CORES}"]


class Result(NamedTuple):
    """`found_s` is when the first job was granted half as much again as its even share, if it was."""

    steps_per_s: list[float]
    found_s: float | None


def run(commands, policy, settle_s):
    settle_s = settle_s if policy == "adaptive" else _START_S
    with (
        tempfile.TemporaryDirectory() as root,
        cluster(Path(root), 1, GPUS, [f"placement.cpu_policy={policy}"], max(_CORES, 2 * GPUS)) as client,
    ):
        if client.nodes()[0].containment == "subreaper" and _CORES < 2 * GPUS:
            sys.exit(f"with {_CORES} cores, the jobs' shares need quotas, so run this with rights to cgroups")
        began, found_s = time.monotonic(), None
        jobs = [client.submit(command, gpus=1).id for command in commands]
        while time.monotonic() < began + settle_s:
            time.sleep(0.5)
            attempts = client.job(jobs[0]).attempts
            cpu = attempts[0].members[0].cpu if attempts else None
            if found_s is None and cpu and cpu.cores >= 1.5 * cpu.even_share:
                found_s = time.monotonic() - began
        before = _steps(client, jobs)
        time.sleep(MEASURE_S)
        pairs = zip(before, _steps(client, jobs), strict=True)
        return Result([(steps - was) / (at - then) for (then, was), (at, steps) in pairs], found_s)


def _steps(client, jobs):
    """Progress is reported once a second, so each job is read as its figure changes."""
    read = []
    for job in jobs:
        was = client.job(job).progress.epoch
        while (steps := client.job(job).progress.epoch) == was:
            time.sleep(0.02)
        read.append((time.monotonic(), steps))
    return read
