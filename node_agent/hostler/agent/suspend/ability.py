"""Which of a node's real cards can suspend a job. One of each model is probed, once for each driver."""

import contextlib
import json
from pathlib import Path

from hostler.agent.drivers import Nvml
from hostler.agent.suspend.probe import probe
from hostler.proto.config import AgentConfig
from hostler.proto.files import write_atomically


def find(config: AgentConfig, home: Path, nvml: Nvml) -> dict[str, str]:
    """By UUID, why a card cannot. Only a success is kept, so a restart tries the others again."""
    if not config.suspend:
        return dict.fromkeys((gpu.uuid for gpu in nvml.gpus), "agent.suspend is off")
    path, proven = home / "suspends.json", []
    with contextlib.suppress(OSError, ValueError, TypeError):
        proven = list(json.loads(path.read_text()))
    problems: dict[str, str] = {}
    for model in {gpu.model for gpu in nvml.gpus if [nvml.version, gpu.model] not in proven}:
        alike = [gpu.uuid for gpu in nvml.gpus if gpu.model == model]
        tries = (probe(uuid, config.driver_timeout) for uuid in alike)
        result = next((each for each in tries if each.tried), None)
        if result and result.problem is None:
            proven.append([nvml.version, model])
            with contextlib.suppress(OSError):
                write_atomically(path, json.dumps(proven).encode())
        else:
            untried = "no such card was idle to try it on when the agent started"
            problems |= dict.fromkeys(alike, result.problem or "" if result else untried)
    return problems
