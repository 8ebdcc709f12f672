"""Plays a trace through admission, the ranker, placement and `apply`, as their services would."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hostler.broker.policy import offer
from hostler.ledger.state import Job, State
from hostler.ledger.ways import way_of
from hostler.loadgen.scripts import Script
from hostler.loadgen.simulator.agents import Agents, Costs
from hostler.loadgen.simulator.ledger import Ledger
from hostler.loadgen.simulator.ranks import KeptRanks
from hostler.loadgen.simulator.results import Moment
from hostler.placement.allocate import allocate
from hostler.placement.observe import observe
from hostler.proto import events as e
from hostler.proto.config import Config
from hostler.proto.job import JobSpec, JobState
from hostler.proto.messages import Ranking
from hostler.proto.node import NodeInfo
from hostler.ranker.order import MOST_RANKED, order

# A pass that starts this many is followed by another at once, so it need not rank far down any queue.
_MOST_STARTS = 8
# Ranks drift even when nothing happens. A pass is made at least once in this many times ranker.min_run.
_TICK = 10
_STUCK_S = 30 * 86400


class Arrival(NamedTuple):
    at_s: float
    spec: JobSpec
    script: Script


class Engine:
    """With `oracle`, jobs are ranked by what they truly have left."""

    def __init__(self, nodes: Sequence[NodeInfo], config: Config, costs: Costs, oracle: bool = False) -> None:
        self.ledger = Ledger(nodes)
        self.moments: list[Moment] = []
        self._state = self.ledger.state
        self._config = config
        self._agents = Agents(self._state, nodes, costs)
        self._offers = offer(self._state, self._agents.reports, config.broker.reserve)
        self._ranks = KeptRanks(self._state, config.ranker, self._agents, oracle)
        # The oracle alone can tell new jobs of one queue apart, so it has to see them all.
        self._head = MOST_RANKED if oracle else 2 * _MOST_STARTS
        self._tick_s = _TICK * max(config.ranker.min_run, 1.0)
        self._young: list[tuple[float, int, int]] = []
        self._passed_at = 0.0
        self._ranking: Ranking | None = None
        self.passes = 0

    def run(self, arrivals: Sequence[Arrival], on_ended: Callable[[int], None] = lambda _: None) -> State:
        """Job n of the state is the nth arrival. `on_ended` hears how many jobs have ended so far."""
        state, agents = self._state, self._agents
        upcoming = [*reversed(arrivals)]
        while upcoming or state.placed or state.waiting:
            due_at = min(upcoming[-1].at_s if upcoming else math.inf, agents.next_at())
            now, seq = min(due_at, self._wake_at()), state.seq
            if due_at == math.inf and now > state.now + _STUCK_S:
                raise RuntimeError(f"jobs wait on an idle cluster, {state.now:.0f} s into the trace")
            self._ranks.forget(agents.advance(now))
            self._hear(now)
            while upcoming and upcoming[-1].at_s <= now:
                arrival = upcoming.pop()
                agents.expect(self.ledger.submit(arrival.spec, now), arrival.script)
            ripe = self._ripe(now)
            if state.seq > seq or now >= self._passed_at + self._tick_s or self._may_be_taken(ripe, now):
                while (state.waiting or state.suspended) and self._pass(now):
                    pass
                self._note(now)
                on_ended(state.last_job - state.pending - len(state.placed))
        return state

    def _note(self, now: float) -> None:
        state = self._state
        gpus = sum([len(node.books.owners) + len(node.books.tenants) for node in state.nodes.values()])
        moment = Moment(now, gpus, state.pending + len(state.suspended))
        if not self.moments or self.moments[-1][1:] != moment[1:]:
            self.moments.append(moment)

    def _pass(self, now: float) -> bool:
        """Whether another could do more."""
        self.passes += 1
        state, config = self._state, self._config
        self._passed_at = now
        ranking = self._ranking = order(state, config.ranker, self._ranks.at(now), now, self._head)
        decisions = allocate(
            state, self._agents.reports, ranking, self._offers, config, now, _MOST_STARTS, explain=False
        ).decisions
        if not decisions:
            return False
        self.ledger.write(decisions, now)
        for decision in decisions:
            self._agents.obey(decision, now)
        self._ranks.forget(state.jobs[decision.job] for decision in decisions)
        self._hear(now)
        started = [state.jobs[each.job] for each in decisions if isinstance(each, e.Started | e.Resumed)]
        for job in () if ranking.strict else started:
            heapq.heappush(self._young, (now + config.ranker.min_run, job.id, job.preemptions))
        return len(started) < len(decisions) or sum(len(j.queue.members) for j in started) >= _MOST_STARTS

    def _hear(self, now: float) -> None:
        if news := [fact for report in self._agents.news() for fact in observe(self._state, report, now)]:
            self.ledger.write(news, now)

    def _wake_at(self) -> float:
        """When a pass might do something though no job has come or gone."""
        state = self._state
        if (
            not (state.waiting or state.suspended)
            or not state.placed
            or not self._ranking
            or self._ranking.strict
        ):
            return math.inf
        return min(self._young[0][0] if self._young else math.inf, self._passed_at + self._tick_s)

    def _ripe(self, now: float) -> list[Job]:
        """The jobs that can be preempted from now on."""
        ripe, young = [], self._young
        while young and young[0][0] <= now:
            _, job_id, preemptions = heapq.heappop(young)
            job = self._state.placed.get(job_id)
            if job and job.preemptions == preemptions and job.state == JobState.RUNNING:
                way = way_of(job, self._agents.reports.get, self._config.ranker.min_run, now)
                if not isinstance(way, str) and way.not_before > now:
                    heapq.heappush(young, (way.not_before, job_id, preemptions))
                elif not isinstance(way, str):
                    ripe.append(job)
        self._ranks.forget(ripe)
        return ripe

    def _may_be_taken(self, ripe: Sequence[Job], now: float) -> bool:
        """Most rank before all that wait, and so are not worth a pass."""
        last = self._ranking
        if not ripe or last is None or last.over_share or self._state.holds:
            return bool(ripe)
        ranks = self._ranks.at(now)
        waiting = (
            rank for job, rank in last.waiting.items() if self._state.jobs[job].state != JobState.RUNNING
        )
        first = next(waiting, math.inf)
        return any(job.attempts[-1].turn_s for job in ripe) or first < max([ranks[job.id] for job in ripe])
