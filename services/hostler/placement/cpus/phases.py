"""A member's curves: one for each thing that it does by turns, such as training and validating."""

from dataclasses import dataclass, field

from hostler.placement.cpus.curve import Curve
from hostler.placement.cpus.readings import Reading

_MOST_PHASES = 3
# Under this, the GPU is not in use yet, or the job is not computing at all.
_LEAST_GPU, _LEAST_CORES = 0.02, 0.01


@dataclass
class Phase:
    """`probed` are the cores that it was tried with."""

    by_progress: Curve = field(default_factory=Curve)
    by_gpu: Curve = field(default_factory=Curve)
    seconds: float = 0.0
    readings: int = 0
    probed: set[float] = field(default_factory=set)

    @property
    def curve(self) -> Curve:
        """Progress is what counts, but most jobs show it too seldom."""
        return self.by_progress if len(self.by_progress) >= max(1, len(self.by_gpu) - 1) else self.by_gpu

    def speeds(self, reading: Reading) -> list[tuple[Curve, float]]:
        gpu = reading.gpu if (reading.gpu or 0) > _LEAST_GPU else None
        pairs = ((self.by_progress, reading.progress_per_s), (self.by_gpu, gpu))
        return [(curve, speed) for curve, speed in pairs if speed]

    def admits(self, reading: Reading, cores: float) -> bool:
        return not any(curve.contradicts(cores, speed) for curve, speed in self.speeds(reading))


class Phases:
    """`remembered` is the curve of its kind, which goes for the phase that it spends most time in.

    It is `puzzled` while the last reading fits no phase, and `blind` while that showed no speed at all.
    """

    def __init__(self, remembered: Curve) -> None:
        self.remembered = remembered
        self.now = Phase()
        self.puzzled = False
        self.blind = False
        self._all = [self.now]

    @property
    def main(self) -> Phase:
        return max(self._all, key=lambda phase: phase.seconds)

    def curve(self, phase: Phase) -> Curve:
        return phase.curve.over(self.remembered) if phase is self.main else phase.curve

    def see(self, reading: Reading, cores: float) -> bool:
        """Whether it has gone into another phase. That takes two odd readings: one may hold the change."""
        was = self.now
        self.blind = cores < _LEAST_CORES or not was.speeds(reading)
        odd = not self.blind and not was.admits(reading, cores)
        self.puzzled = odd and not self.puzzled
        if self.blind or self.puzzled:
            return False
        if odd:
            self.now = (
                next((phase for phase in self._all if phase.admits(reading, cores)), None) or self._new()
            )
        for curve, speed in self.now.speeds(reading):
            curve.add(cores, speed)
        self.now.seconds += reading.span_s
        self.now.readings += 1
        return odd

    def _new(self) -> Phase:
        self._all = [*sorted(self._all, key=lambda phase: -phase.seconds)[: _MOST_PHASES - 1], Phase()]
        return self._all[-1]
