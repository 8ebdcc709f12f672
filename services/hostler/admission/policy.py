"""Turns what a user asks into the event that records it, or refuses."""

import heapq
import re
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from hostler.admission import fields
from hostler.ledger.apply import no_such_job
from hostler.ledger.capacity import never_fits, too_few_nodes
from hostler.ledger.state import State
from hostler.proto import limits
from hostler.proto.config import Config
from hostler.proto.events import CancelRequested
from hostler.proto.job import JobSpec, Role, Shape, Stop
from hostler.proto.problems import RefusedError
from hostler.proto.request import CancelRequest, JobRequest
from hostler.proto.text import count

_LAUNCHERS = re.compile(r"python[0-9.]*|bash|sh|torchrun|accelerate|deepspeed|uv|env")
_SHELL_WORDS = {"for", "while", "until", "if", "case", "cd", "source", "set", "export", "exec", "trap"}
_PLAIN = re.compile(r"\w[\w.+-]*")


class Admission(NamedTuple):
    spec: JobSpec
    env: dict[str, str]


def admit(state: State, config: Config, user: str, document: object) -> Admission:
    request = fields.checked(document, JobRequest)
    command = fields.command(request.get("command"))
    env = fields.env(request.get("env", {}))
    nodes = request.get("nodes", 1)
    if nodes > 1 and request.get("preempt") == "suspend":
        raise RefusedError("preempt: a gang would time out while it was suspended; use requeue", "preempt")
    spec = JobSpec(
        name=fields.label("name", request["name"]) if "name" in request else default_name(command),
        user=fields.label("user", request["user"]) if "user" in request else user,
        team=fields.label("team", request["team"]) if "team" in request else None,
        roles=(),
        workdir=fields.workdir(request["workdir"]) if "workdir" in request else None,
        epochs=request.get("epochs"),
        progress=fields.pattern(request["progress"], request.get("epochs"))
        if "progress" in request
        else None,
        preempt=request.get("preempt", "auto"),
        signal=fields.signal_name(request.get("signal", "SIGTERM")),
        signal_asked="signal" in request,
        grace_s=fields.grace(request["grace"])
        if "grace" in request
        else float(config.admission.default_grace),
        time_limit_s=fields.time_limit(request["time_limit"]) if "time_limit" in request else None,
        retries=request.get("retries", 0),
    )
    shape = _shape(state, config, request)
    role = Role(count=nodes, shape=shape, command=command, memory_asked="memory" in request)
    if state.pending >= config.admission.max_pending:
        waiting = count(state.pending, "waiting job")
        raise RefusedError(f"the queue is at its limit of {waiting} (admission.max_pending)", None, 429)
    return Admission(replace(spec, roles=(role,)), env)


def cancel(state: State, user: str, job_id: int, document: object) -> CancelRequested | None:
    """None if the job has already ended, which is no error."""
    request = fields.checked(document, CancelRequest)
    if (job := state.jobs.get(job_id)) is None:
        refusal = no_such_job(job_id)
        raise RefusedError(refusal.detail, refusal.field, refusal.status)
    stop = Stop(
        fields.signal_name(request.get("signal", "SIGTERM")),
        fields.grace(request["grace"]) if "grace" in request else job.spec.grace_s,
    )
    return None if job.state.finished else CancelRequested(job_id, user, stop, request.get("force", False))


def default_name(command: str | tuple[str, ...]) -> str:
    """The script rather than its interpreter: `python -u src/train.py` is "train.py"."""
    given = re.split(r"[\s;&|]+", command.strip()) if isinstance(command, str) else command
    words = [word.rsplit("/", 1)[-1] for word in given]
    name = words[0]
    if isinstance(command, str) and (name in _SHELL_WORDS or not _PLAIN.fullmatch(name)):
        name = "shell"
    if name == "shell" or _LAUNCHERS.fullmatch(name):
        named = (word for before, word in pairwise(words) if before == "-m" or word.endswith((".py", ".sh")))
        name = next((word for word in named if _PLAIN.fullmatch(word)), name)
    return "".join(filter(str.isprintable, name)).strip()[: limits.NAME_CHARS] or "job"


def _shape(state: State, config: Config, request: JobRequest) -> Shape:
    gpu_memory_mib = fields.size("gpu_memory", request["gpu_memory"]) if "gpu_memory" in request else 0
    gpus = request.get("gpus", 0)
    if gpus and gpu_memory_mib:
        raise RefusedError("gpu_memory asks for a share of one GPU, so leave out gpus", "gpu_memory")
    on_gpu = bool(gpus or gpu_memory_mib)
    model = fields.label("gpu_model", request["gpu_model"]) if "gpu_model" in request else None
    if model is not None and not on_gpu:
        raise RefusedError("gpu_model needs gpus or gpu_memory beside it", "gpu_model")
    cpus = request.get("cpus", "auto")
    shape = Shape(
        gpus=gpus,
        gpu_model=model,
        gpu_memory_mib=gpu_memory_mib,
        cpus=cpus if isinstance(cpus, int) else None if on_gpu else 1,
        memory_mib=fields.size("memory", request["memory"]) if "memory" in request else 1,
    )
    # With no node yet nothing can be ruled out, and the job waits for one.
    nodes = [node.info for node in state.nodes.values()]
    wanted, reserve_mib = request.get("nodes", 1), config.broker.reserve
    if nodes and (
        refusal := never_fits(shape, nodes, reserve_mib) or too_few_nodes(shape, wanted, nodes, reserve_mib)
    ):
        raise RefusedError(refusal.detail, refusal.field)
    if "memory" in request:
        return shape
    default_mib = config.admission.default_memory * max(1, gpus)
    able_mib = (node.memory_mib for node in nodes if not never_fits(shape, [node], reserve_mib))
    return replace(shape, memory_mib=min([default_mib, *heapq.nlargest(wanted, able_mib)]))
