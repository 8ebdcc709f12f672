"""Reads a job's progress from what it prints."""

import re

from hostler.agent.output import ESCAPES
from hostler.proto.job import Progress

_LONGEST_LINE = 4096
# "Epoch 3/10", "epoch [3/10]", "Epoch: 3 of 10", or a bare "epoch 3". Not "12.5s per epoch: 3".
_EPOCH = re.compile(
    rb"(?<![a-z_/])(?<!per )(?<!best )epoch[ \t:=#\[(]{0,8}([0-9]{1,9})(?![0-9]|\.[0-9]|[a-z])"
    rb"(?:[ \t]{0,8}(?:/|of)[ \t]{0,8}([0-9]{1,10})(?![0-9]))?"
)


class ProgressReader:
    """Most tools print an epoch's number as it begins, so only the epochs before it count as done."""

    def __init__(self, declared_epochs: int | None) -> None:
        self.progress: Progress | None = None
        self._declared_epochs = declared_epochs
        self._partial = b""
        self._first_epoch = 1
        self._since = (0.0, 0.0)

    def feed(self, data: bytes, now: float) -> None:
        data = self._partial + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial = data[cut:][-_LONGEST_LINE:]
        lines = data[:cut].lower()
        if b"epoch" in lines:
            for match in _EPOCH.finditer(ESCAPES.sub(b"", lines)):
                self._see(int(match[1]), int(match[2]) if match[2] else None, now)

    def finish(self, now: float) -> None:
        self.feed(b"\n", now)

    def _see(self, epoch: int, printed_epochs: int | None, now: float) -> None:
        if printed_epochs:
            self._declared_epochs = None  # from now on, a bare number is a mention of some other epoch
        epochs = printed_epochs or self._declared_epochs
        last = self.progress
        if not epochs or epoch > epochs or (last and (epoch, epochs) == (last.epoch, last.epochs)):
            return
        if epoch == 0:
            self._first_epoch = 0
        fraction = (epoch - self._first_epoch) / epochs
        if last is None or epochs != last.epochs or epoch < last.epoch:
            self._since = (now, fraction)  # a new run, such as the next fold or a resumed checkpoint
        since, since_fraction = self._since
        per_s = (fraction - since_fraction) / (now - since) if now > since else None
        self.progress = Progress(fraction, epoch, epochs, per_s)
