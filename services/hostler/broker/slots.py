"""Cuts a card's memory into slots. CUDA places the memory itself, so they can be cut anew at no cost."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Mechanisms(NamedTuple):
    """gScale's. A cluster has them all, and a benchmark switches each off to see what it is worth."""

    slot_sharing: bool = True
    fine_slots: bool = True
    predictive_copy: bool = True
    copy_aware_order: bool = True


class Run(NamedTuple):
    """The tenants of the first lap are those on the card."""

    lap: int
    start_mib: int


def sizes(shares: Mapping[str, int], room_mib: int, mechanisms: Mechanisms) -> dict[str, int]:
    """Without fine slots, the card has equal ones that any tenant fits. Without slot sharing it has one."""
    if mechanisms.slot_sharing and mechanisms.fine_slots:
        return dict(shares)
    number = max(1, room_mib // max(shares.values())) if mechanisms.slot_sharing else 1
    return {key: max(share, room_mib // number) for key, share in shares.items()}


def lay_out(ranked: Iterable[tuple[str, int, bool]], room_mib: int) -> dict[str, Run]:
    """End to end and round again, so that each overlaps as few as it can, and not its neighbours in line.

    Each is a key, a size, and whether it may be on the card. It goes in the first lap that has room.
    """
    ends, runs = [0], {}
    for key, size_mib, resides in ranked:
        laps = range(0 if resides else 1, len(ends))
        lap = next((lap for lap in laps if not ends[lap] or ends[lap] + size_mib <= room_mib), len(ends))
        ends += [0] * (lap == len(ends))
        runs[key] = Run(lap, ends[lap])
        ends[lap] += size_mib
    return runs
