"""Puts a trace's jobs to admission."""

from collections.abc import Sequence

from msgspec.structs import replace

from hostler.admission.policy import admit
from hostler.loadgen.simulator.ledger import Ledger
from hostler.loadgen.sizing import Mode, Request, Sizer, nodes_of
from hostler.loadgen.traces.model import Machine, TraceJob
from hostler.proto.config import Config
from hostler.proto.job import JobSpec
from hostler.proto.problems import RefusedError

NOBODY = "unknown"
_TOO_BIG = {
    "gpus": "more GPUs",
    "nodes": "more nodes",
    "gpu_memory": "more GPU memory",
    "cpus": "more cores",
    "memory": "more RAM",
}


class Door:
    """`modes` say how jobs on one node, and how gangs, make way. Admission's answers depend only on the nodes,
    so each request is put to it once.
    """

    def __init__(self, machines: Sequence[Machine], config: Config, modes: tuple[Mode, Mode]) -> None:
        self.nodes = nodes_of(machines)
        self._state = Ledger(self.nodes).state
        self._config = config
        self._modes = modes
        self._sizer = Sizer(
            self.nodes,
            config.broker.reserve,
            counts_cores=all(machine.cpus for machine in machines),
            counts_memory=all(machine.memory_mib for machine in machines),
        )
        self._answers: dict[TraceJob, JobSpec | str] = {}

    def admit(self, job: TraceJob) -> JobSpec | str:
        """A sentence says why it is left out."""
        kind = job._replace(submit_s=0, run_s=0, id=None, waited_s=None)
        if kind not in self._answers:
            try:
                self._answers[kind] = self._spec(self._sizer.requests(kind))
            except RefusedError as error:
                more = _TOO_BIG.get(error.refusal.field or "")
                self._answers[kind] = f"too big for the cluster ({more})" if more else f"refused: {error}"
        return self._answers[kind]

    def _spec(self, requests: Sequence[Request]) -> JobSpec:
        """The HTTP API takes one role, so those of an uneven gang are admitted apart."""
        gang = len(requests) > 1 or requests[0]["nodes"] > 1
        common = {"command": "train", "preempt": self._modes[gang]}
        specs = [admit(self._state, self._config, NOBODY, request | common).spec for request in requests]
        return replace(specs[0], roles=tuple(spec.roles[0] for spec in specs))
