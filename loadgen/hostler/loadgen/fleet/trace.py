"""A fleet's training as a plain trace, for comparing ranking policies on any cluster."""

from collections.abc import Sequence

from hostler.loadgen.fleet import requests
from hostler.loadgen.fleet.arrivals import Run
from hostler.loadgen.fleet.model import Fleet
from hostler.loadgen.traces.model import Machine, Trace, TraceJob


def machines(fleet: Fleet) -> list[Machine]:
    return [
        Machine(each.gpus, each.cpus, None, None, each.gpu_memory) for _, each, _ in requests.nodes(fleet)
    ]


def as_trace(name: str, fleet: Fleet, runs: Sequence[Run], most: int | None) -> Trace:
    """Each step is a job, submitted when the one before would end if it had not waited."""
    jobs = []
    for run in runs:
        at_s = run.at_s
        for step, script in zip(fleet.training[run.name].steps.values(), run.scripts.values(), strict=True):
            job = TraceJob(
                at_s, script.run_s, step.gpus * step.nodes, gpu_memory_mib=step.gpu_memory, user=run.user
            )
            jobs.append(
                job._replace(nodes=step.nodes, cpus=None if step.on_gpus else (step.cpus or 1) * step.nodes)
            )
            at_s += script.run_s
    return Trace(name, "generated", sorted(jobs, key=lambda job: job.submit_s)[:most], {})
