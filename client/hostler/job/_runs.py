"""What the callbacks share."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path
from typing import NoReturn

from hostler import job

_numbers = itertools.count(1)


def own_file(name: str | None, ending: str) -> Path | None:
    """One for each training run of the job, such as each fold, and the same in every attempt."""
    name = name or f"{Path(sys.argv[0]).stem}-{next(_numbers)}"
    return job.checkpoint_dir() / f"{name}.{ending}" if "HOSTLER_CHECKPOINT_DIR" in os.environ else None


def leave() -> NoReturn:
    """Neither the program nor a shell round it may go on as if training were over."""
    # A launcher ends all ranks as soon as one has gone, so none goes while another is saving.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
    raise SystemExit(75)
