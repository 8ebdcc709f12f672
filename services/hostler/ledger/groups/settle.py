"""Works through all that follows from one event. It is a loop, as a chain of dependants may be long."""

from hostler.ledger.entries import Array, Group, Pipeline, Schedule, Service
from hostler.ledger.groups import batches, schedules, services
from hostler.ledger.groups.make import tell_dependants
from hostler.ledger.moves import finish
from hostler.ledger.state import State
from hostler.proto.job import JobState
from hostler.proto.text import listed


def settle(state: State) -> None:
    while state.stirred:
        stirred, state.stirred = state.stirred, {}
        for entry in map(state.entries.__getitem__, stirred):
            if isinstance(entry, Group) and not entry.state.finished:
                _tend(state, entry)
            if isinstance(entry, Service):
                services.stir_predecessors(state, entry)
            tell_dependants(state, entry)


def _tend(state: State, group: Group) -> None:
    if group.cancelled_by:
        if not group.live or isinstance(group, Schedule):
            going = f"; {listed('run', list(group.live))} will go on" * bool(group.live)
            finish(state, group, JobState.CANCELLED, f"cancelled by {group.cancelled_by}{going}", state.now)
    elif group.awaits:
        pass
    elif isinstance(group, Array):
        batches.tend_array(state, group)
    elif isinstance(group, Pipeline):
        batches.tend_pipeline(state, group)
    elif isinstance(group, Service):
        services.tend_service(state, group)
    elif isinstance(group, Schedule):
        schedules.tend_schedule(state, group)
