"""How much of each GPU its tenants may have between them."""

from collections.abc import Mapping

from hostler.ledger.state import State
from hostler.proto.messages import GpuUse, Offers, Report


def offer(state: State, reports: Mapping[str, Report], reserve_mib: int) -> Offers:
    """A card's memory, less the reserve, less whatever is in use there that no tenant has booked.

    An offer is a total and not what is left of it, so a stale one cannot lend the same memory twice.
    For a card that one job has whole, it is what the card could lend once that job has left.
    """
    offers = {}
    for name, report in reports.items():
        if node := state.nodes.get(name):
            offers[name] = {
                gpu.index: max(
                    0, gpu.lendable_mib(reserve_mib) - _unbooked_mib(use, node.books.booked_mib(gpu))
                )
                for gpu in node.info.gpus
                if (use := report.gpus.get(gpu.uuid)) and use.fault is None
            }
    return Offers(offers)


def _unbooked_mib(use: GpuUse, booked_mib: int) -> int:
    """Processes that are not ours, and tenants beyond their share. Unknown owners count as tenants."""
    used_mib = use.used_mib or 0
    ours_mib = used_mib if use.ours_mib is None else min(use.ours_mib, used_mib)
    return used_mib - min(ours_mib, booked_mib)
