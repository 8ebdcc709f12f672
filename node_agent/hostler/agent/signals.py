"""Which of a job's processes a stop signal goes to."""

import contextlib

import psutil

from hostler.agent import tree

# From a script's --signal: "batch" for the script alone, and "steps" for what srun has started.
TARGET_VARIABLE = "SLURM_SIGNAL_TARGET"


def recipients(processes: list[psutil.Process]) -> list[psutil.Process]:
    """PyTorch raises an error if a loader's worker dies, even while it saves. srun would pass it on again."""
    return [each for each in processes if not (tree.is_loader_worker(each) or _is_srun(each))]


def targeted(processes: list[psutil.Process], target: str, has_parent: bool) -> list[psutil.Process]:
    """`processes` have the job's first one first, which is the script unless that `has_parent`."""
    if target == "steps":
        return list(filter(_is_in_a_step, recipients(processes)))
    with contextlib.suppress(psutil.Error, OSError, IndexError, ValueError):
        return [min(processes[0].children(), key=tree.born)] if has_parent else processes[:1]
    return []


def _is_srun(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == "hostler-srun"
    return False


def _is_in_a_step(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "SLURM_STEP_NUM_TASKS" in process.environ()
    return False
