"""Makes a Lightning run report its progress, and save and exit when it is to make way.

callback = HostlerCallback()
Trainer(callbacks=[callback]).fit(model, ckpt_path=callback.last_checkpoint)
"""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path
from typing import Any

from hostler import job

# The two distributions have separate classes, and a Trainer takes only its own kind of callback.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback

__all__ = ["HostlerCallback"]


class HostlerCallback(Callback):
    def __init__(self) -> None:
        self._step = -1

    @property
    def last_checkpoint(self) -> str | None:
        """What an earlier attempt saved as it made way. Off the cluster, None."""
        path = _path()
        return str(path) if path and path.exists() else None

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # Between two optimiser steps, accumulated gradients would be lost.
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if trainer.is_global_zero:
            _report(trainer)
        if job.should_stop() and (path := _path()):
            trainer.save_checkpoint(path, weights_only=False)
            # Were `fit` to return, the program would go on as if training were over.
            raise SystemExit(0)


def _path() -> Path | None:
    return job.checkpoint_dir() / "lightning.ckpt" if "HOSTLER_CHECKPOINT_DIR" in os.environ else None


def _report(trainer: Any) -> None:
    batches, epochs, steps = trainer.num_training_batches, trainer.max_epochs or -1, trainer.max_steps
    within = (
        trainer.fit_loop.epoch_loop.batch_progress.current.ready / batches if math.isfinite(batches) else 0
    )
    done = trainer.current_epoch + min(1, within)
    if steps > 0 and (epochs <= 0 or trainer.global_step / steps > done / epochs):
        job.report(min(steps, trainer.global_step), steps)
    elif epochs > 0:
        job.report(min(epochs, done), epochs)
