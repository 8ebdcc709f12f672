"""The variables that a job starts with. Only a listed few come from the agent's own."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from hostler.agent import emulator
from hostler.agent.directory import MARK_VARIABLE, Brief

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH")
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def inherited() -> dict[str, str]:
    return {"PATH": os.defpath} | {name: os.environ[name] for name in _INHERITED if name in os.environ}


def for_job(
    key: str, brief: Brief, asked: Mapping[str, str], node: str, emulator_dir: Path
) -> dict[str, str]:
    launch = brief.launch
    defaults = dict.fromkeys(_THREAD_COUNTS, str(launch.cpus)) | {
        "PYTHONUNBUFFERED": "1",
        "PWD": brief.workdir,
    }
    ours = {
        "HOSTLER_JOB_ID": str(launch.job),
        "HOSTLER_ATTEMPT": str(launch.attempt),
        "HOSTLER_CPUS": str(launch.cpus),
        "HOSTLER_CHECKPOINT_DIR": brief.checkpoint_dir,
        "HOSTLER_NODE": node,
        "HOSTLER_PYTHON": sys.executable,
        MARK_VARIABLE: key,
        "CUDA_VISIBLE_DEVICES": ",".join(launch.gpus),
    }
    if launch.gpu_memory_mib:
        ours["HOSTLER_GPU_MEMORY_MIB"] = str(launch.gpu_memory_mib)
        # Or JAX and TensorFlow would take most of the card as they start.
        defaults |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    if any((emulator_dir / uuid).exists() for uuid in launch.gpus):
        ours[emulator.DIR_VARIABLE] = str(emulator_dir)
    return inherited() | defaults | dict(asked) | ours
