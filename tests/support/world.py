"""A cluster in memory: the services' own policy and `apply`, with the state validated at every step."""

from hostler.admission.policy import admit, cancel
from hostler.broker.policy import offer
from hostler.ledger.apply import apply
from hostler.ledger.state import State
from hostler.ledger.validate import validate
from hostler.placement.allocate import allocate
from hostler.proto import events as e
from hostler.proto.codec import decode_record, encode
from hostler.proto.config import Config
from hostler.proto.job import Exit
from hostler.proto.messages import GpuUse, Report
from hostler.proto.node import Gpu, NodeInfo
from hostler.ranker.policy import rank


def node(name, gpus=0, cpus=64, memory_gib=512, model="NVIDIA A100-SXM4-40GB", islands=(), numa=None):
    """`islands` are groups of GPUs joined by NVLink, and `numa` gives each GPU's NUMA node."""
    cards = tuple(
        Gpu(
            uuid=f"{name}{index}",
            index=index,
            model=model if isinstance(model, str) else model[index],
            memory_mib=16 * 1024,
            numa=numa[index] if numa else None,
            nvlinks=tuple(peer for group in islands if index in group for peer in group if peer != index),
        )
        for index in range(gpus)
    )
    return NodeInfo(name=name, agent_id=name, cpus=cpus, memory_mib=memory_gib * 1024, gpus=cards)


class World:
    def __init__(self, *nodes, policy="elas"):
        self.state = State()
        self.config = Config()
        self.policy = policy
        self.now = 1000.0
        self.progress = {}
        self.uses = {}
        self.broker_runs = True
        self.write(e.Takeover(1), *map(e.NodeJoined, nodes))

    def write(self, *events, epoch=1):
        seq = self.state.seq + 1
        record = e.Record(id=f"r{seq}", at=self.now, epoch=epoch, events=events)
        outcomes = apply(self.state, seq, decode_record(encode(record)))
        validate(self.state)
        return outcomes

    def admit(self, **fields):
        return admit(self.state, self.config, "ada", {"command": "true"} | fields).spec

    def submit(self, **fields):
        return self.write(e.Submitted(self.admit(**fields)))[0].job

    def cancel(self, job, **fields):
        if event := cancel(self.state, "ada", job, fields):
            self.write(event)

    def ranking(self):
        return self.policy and rank(self.state, self.policy, lambda job: self.progress.get(job.id), self.now)

    def plan(self):
        reports = {
            name: Report(
                node=n.info, gpus={gpu.uuid: self.uses.get(gpu.uuid, GpuUse()) for gpu in n.info.gpus}
            )
            for name, n in self.state.nodes.items()
        }
        reserve_mib = self.config.broker.reserve
        offers = offer(self.state, reports, reserve_mib) if self.broker_runs else None
        return allocate(self.state, reports, self.ranking(), offers, reserve_mib)

    def schedule(self):
        """Starts what fits, and returns each started job's first member."""
        starts = self.plan().starts
        self.write(*starts)
        for start in starts:
            assert start.job in self.state.placed, "apply dropped a start that placement planned"
            self.write(
                *(e.Launched(start.job, start.attempt, i, self.now, ()) for i in range(len(start.members)))
            )
        return {start.job: start.members[0] for start in starts}

    def place(self, **fields):
        job = self.submit(**fields)
        return self.schedule()[job]

    def reason(self, **fields):
        job = self.submit(**fields)
        return self.plan().waits.reasons[job]

    def exit(self, job, code=0, member=0, cause="exited"):
        attempt = len(self.state.jobs[job].attempts)
        self.write(e.Exited(job, attempt, member, Exit(cause, code, f"exit code {code}", self.now)))

    def state_of(self, job):
        return self.state.jobs[job].state
