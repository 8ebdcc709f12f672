"""A new cluster of emulated GPUs on this machine, for one benchmark."""

import contextlib
import signal
import subprocess
import sys
import time

from hostler.client import Client

HOSTLER = [sys.executable, "-m", "hostler.cli"]


@contextlib.contextmanager
def cluster(root, nodes, gpus, settings, cpus=None):
    directory = root / "cluster"
    machine = ["--emulate-gpus", str(gpus), "--cpus", str(cpus or 2 * gpus), "--memory", "64GiB"]
    agents = ["agent.gpus=none", "agent.name=n1", f"agent.checkpoint_root={root / 'checkpoints'}"]
    sets = [f"--set={each}" for each in (*settings, *agents)]
    command = [*HOSTLER, "up", "--dir", directory, "--port", "0", *machine, *sets]
    with contextlib.ExitStack() as stack:
        up = stack.enter_context(_running(command, stdout=subprocess.PIPE, text=True))
        if not any("Hostler is ready" in line for line in up.stdout):
            sys.exit("the cluster did not start")
        for name in (f"n{number}" for number in range(2, nodes + 1)):
            agent = [*HOSTLER, "agent", "--config", directory / "run/agent.toml", "--name", name]
            stack.enter_context(_running([*agent, "--dir", root / name], stderr=subprocess.DEVNULL))
        client = Client((directory / "url").read_text().strip(), (directory / "token").read_text().strip())
        deadline = time.monotonic() + 60
        while sum(node.state == "ready" for node in client.nodes()) < nodes:
            if time.monotonic() > deadline:
                sys.exit("an agent did not join")
            time.sleep(0.1)
        try:
            yield client
        finally:
            for job in client.jobs(state="pending,running,suspended,stopping"):
                client.wait(client.cancel(job.id, grace="0s").id, timeout_s=60)


@contextlib.contextmanager
def _running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
