"""One trace under several policies, and on clusters of several sizes."""

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hostler.loadgen import scripts
from hostler.loadgen.scripts import Habits
from hostler.loadgen.simulator import sizes
from hostler.loadgen.simulator.agents import Costs
from hostler.loadgen.simulator.door import NOBODY, Door
from hostler.loadgen.simulator.engine import Arrival, Engine
from hostler.loadgen.simulator.results import RECORDED, Outcome, Run, Sized, Study, waits
from hostler.loadgen.simulator.workers import OnProgress, run_all
from hostler.loadgen.sizing import Mode
from hostler.loadgen.traces.model import Machine, Trace, TraceJob
from hostler.proto import config
from hostler.proto.config import Config
from hostler.proto.problems import UserError
from hostler.proto.units import format_duration
from hostler.ranker.policy import POLICIES

ORACLE = "oracle"
NAMES = (*POLICIES, ORACLE)
MOST_JOBS = 1_000_000
# Other schedulers have no such guards, and a bound should not pay for them.
_UNGUARDED = ("fifo", "tiresias", ORACLE)
_SETTINGS = (
    "ranker.min_run",
    "ranker.fairness",
    "ranker.max_wait",
    "admission.default_memory",
    "broker.reserve",
)


class Setup(NamedTuple):
    """`modes` say how jobs on one node, and gangs, make way. `settings` are as for `--set`.

    `thorough` takes none of the engine's short cuts, to show what they are worth.
    """

    habits: Habits = Habits()
    costs: Costs = Costs()
    modes: tuple[Mode, Mode] = ("requeue", "requeue")
    settings: Sequence[str] = ()
    seed: int = 1
    thorough: bool = False

    def check(self) -> None:
        self.config()
        for name in (setting.partition("=")[0].strip() for setting in self.settings):
            if name not in _SETTINGS:
                how = "use --policy" if name == "ranker.policy" else f"it goes by {', '.join(_SETTINGS)}"
                raise UserError(f"--set: {name} does nothing in the simulator; {how}")

    def config(self, policy: str = "elas-plus") -> Config:
        guards = f"ranker.fairness={'false' if policy in _UNGUARDED else 'true'}"
        name = f"ranker.policy={'elas-plus' if policy == ORACLE else policy}"
        return config.load(None, [guards, *self.settings, name])


def study(
    trace: Trace,
    machines: Sequence[Machine] | None,
    policies: Sequence[str],
    setup: Setup,
    loads: Sequence[float] = (),
    on_progress: OnProgress = lambda done, total: None,
) -> Study:
    """Without `machines`, the cluster is sized to the trace. Each of the `loads` is one more size to try."""
    if len(trace.jobs) > MOST_JOBS:
        raise UserError(f"{trace.name} is over the limit of {MOST_JOBS:,} jobs; see --jobs and --where")

    def door(machines: Sequence[Machine]) -> Door:
        return Door(machines, setup.config(), setup.modes)

    chosen = machines is None
    machines = machines or sizes.usual_cluster(trace.jobs, door)
    trace = door(machines).sift(trace)
    jobs = trace.jobs
    others = sorted(
        {len(m): m for m in (sizes.for_load(jobs, machines, x, door) for x in loads)}.values(), key=len
    )
    clusters = [machines, *(each for each in others if list(each) != list(machines))]

    def task(machines: Sequence[Machine], policy: str) -> Callable[[Callable[[int], None]], Run]:
        return lambda on_ended: simulate(jobs, machines, policy, setup, on_ended)

    runs = run_all([task(each, policy) for each in clusters for policy in policies], len(jobs), on_progress)
    by_size = {
        len(each): runs[n * len(policies) : (n + 1) * len(policies)] for n, each in enumerate(clusters)
    }
    sweep = [
        Sized(sizes.describe(jobs, each), {run.policy: waits(run.outcomes) for run in by_size[len(each)]})
        for each in (sorted(clusters, key=len) if loads else ())
    ]
    shown = [*_recorded(jobs, runs[0]), *runs[: len(policies)]]
    assumptions = _assumptions(setup, shown, machines, chosen)
    if sweep and sizes.is_within(jobs, others[0][:-1], max(loads)):
        assumptions.append(f"No cluster of fewer than {len(others[0])} such nodes has room for every job.")
    return Study(
        trace.name,
        trace.format,
        trace.began,
        dict(trace.left_out),
        sizes.describe(jobs, machines),
        assumptions,
        shown,
        sweep,
    )


def simulate(
    jobs: Sequence[TraceJob],
    machines: Sequence[Machine],
    policy: str,
    setup: Setup,
    on_ended: Callable[[int], None] = lambda _: None,
) -> Run:
    """For jobs that all fit the cluster."""
    settings = setup.config(policy)
    door = Door(machines, settings, setup.modes)
    written = scripts.write([job.run_s for job in jobs], setup.habits, setup.seed)
    arrivals = []
    for job, script in zip(jobs, written, strict=True):
        spec = door.admit(job)
        assert not isinstance(spec, str), spec
        arrivals.append(Arrival(job.submit_s - jobs[0].submit_s, spec, script))
    engine = Engine(door.nodes, settings, setup.costs, policy == ORACLE, setup.thorough)
    gc.disable()  # the state only grows, and has no cycles, so collecting would cost more with every job
    try:
        state = engine.run(arrivals, on_ended)
    finally:
        gc.enable()
    outcomes = []
    for job, ended in zip(jobs, state.jobs.values(), strict=True):
        assert ended.finished_at is not None
        wait_s = max(0.0, round(ended.finished_at - ended.submitted_at - job.run_s, 6))
        gpus = ended.weight if ended.size.gpus else 0
        outcomes.append(
            Outcome(job.user or NOBODY, gpus, ended.submitted_at, job.run_s, wait_s, ended.preemptions)
        )
    return Run(
        policy,
        settings.ranker.fairness and not POLICIES[settings.ranker.policy].strict,
        outcomes,
        engine.moments,
    )


def _recorded(jobs: Sequence[TraceJob], like: Run) -> list[Run]:
    if any(job.waited_s is None for job in jobs):
        return []
    pairs = zip(jobs, like.outcomes, strict=True)
    return [
        Run(RECORDED, False, [o._replace(wait_s=job.waited_s or 0.0, preemptions=0) for job, o in pairs], ())
    ]


def _assumptions(setup: Setup, runs: Sequence[Run], machines: Sequence[Machine], chosen: bool) -> list[str]:
    habits, costs, (alone, gangs) = setup.habits, setup.costs, setup.modes
    ways = {"requeue": "can be requeued", "suspend": "can be suspended", "never": "are never preempted"}
    who = (
        f"Jobs {ways[alone]}"
        if alone == gangs
        else f"Jobs on one node {ways[alone]}, and gangs {ways[gangs]}"
    )
    costly = [f"a preemption costs {format_duration(costs.restart_s)}"] * (setup.modes != ("never", "never"))
    costly += [f"each start costs {format_duration(costs.start_s)}"] * bool(costs.start_s)
    said = [
        "; ".join([who, *costly]) + ".",
        f"Progress is synthetic (seed {setup.seed}): {habits.reporting:.0%} of jobs print it, epochs vary by "
        f"{habits.noise:.0%}, and {habits.early_stop:.0%} of jobs stop early."
        + f" In {habits.misleading:.0%} it says nothing true."
        * bool(habits.misleading),
    ]
    if chosen:
        said.append(
            f"No cluster was given, so this is the smallest with a load of at most {sizes.USUAL_LOAD:.0%}."
        )
    ignored = [
        what
        for what, key in (("cores", "cpus"), ("RAM", "memory_mib"))
        if not all(getattr(m, key) for m in machines)
    ]
    if ignored:
        said.append(f"GPU jobs never wait for {' or '.join(ignored)}, which the cluster does not give.")
    if bare := [run.policy for run in runs if not run.guarded and run.policy != RECORDED]:
        said.append(f"Without Hostler's fairness guards: {', '.join(bare)}.")
    if any(run.policy == ORACLE for run in runs):
        said.append("The oracle knows true run times, so it is a yardstick and no real policy.")
    if setup.settings:
        said.append(f"Settings: {', '.join(setup.settings)}.")
    return said
