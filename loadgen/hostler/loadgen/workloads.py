"""Turns a description of recurring work into a seeded sequence of arrivals."""

import heapq
import itertools
import random
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import msgspec

from hostler.proto.documents import read_yaml
from hostler.proto.problems import UserError
from hostler.proto.text import quoted, suggest
from hostler.proto.units import parse_duration

MOST_JOBS = 100_000
_NAMES = ("facebook",)
_RUN_TIME_SIGMA = 0.25


class Service(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    every: str
    runs_for: str
    epochs: int
    gpus: float = 0.0
    gpu_memory: float = 0.0
    cpus: float = 0.0


class Arrival(NamedTuple):
    at_s: float
    name: str
    run_s: float
    service: Service


def load(name: str) -> dict[str, Service]:
    if name not in _NAMES:
        raise UserError(f"there is no workload {quoted(name)}; {suggest(name, _NAMES)}")
    document = read_yaml(files("hostler.loadgen").joinpath(f"{name}.yaml").read_bytes())
    return msgspec.convert(document, dict[str, Service], strict=False)


def generate(
    services: dict[str, Service], seed: int, span_s: float, jobs: int | None = None
) -> list[Arrival]:
    """The arrivals within `span_s`, or the first `jobs`.

    A service that retrains less often than that still arrives once, so a short run has the whole mix.
    """
    if jobs is not None:
        span_s = jobs / sum(1 / parse_duration(service.every) for service in services.values())
    streams = [
        _arrivals(name, service, random.Random(f"{seed} {name}"), span_s)
        for name, service in services.items()
    ]
    merged: Iterator[Arrival] = heapq.merge(*streams, key=lambda arrival: arrival.at_s)
    wanted = (
        itertools.takewhile(lambda a: a.at_s <= span_s, merged)
        if jobs is None
        else itertools.islice(merged, jobs)
    )
    arrivals = list(itertools.islice(wanted, MOST_JOBS + 1))
    if len(arrivals) > MOST_JOBS:
        raise UserError(f"that is over the limit of {MOST_JOBS:,} jobs in one run")
    return arrivals


def _arrivals(name: str, service: Service, rng: random.Random, span_s: float) -> Iterator[Arrival]:
    every_s, mean_run_s = parse_duration(service.every), parse_duration(service.runs_for)
    at_s = rng.uniform(0, min(every_s, span_s / 2))
    while True:
        run_s = mean_run_s * rng.lognormvariate(-(_RUN_TIME_SIGMA**2) / 2, _RUN_TIME_SIGMA)
        yield Arrival(at_s, name, run_s, service)
        at_s += every_s * rng.uniform(0.9, 1.1)
