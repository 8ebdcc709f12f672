"""`hostler loadgen`."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from hostler.cli import terminal
from hostler.cli.terminal import JsonFlag, print_json, say
from hostler.client import Client
from hostler.proto.problems import UserError
from hostler.proto.text import count
from hostler.proto.units import format_duration, parse_duration

if TYPE_CHECKING:
    from hostler.loadgen.report import Report, Spread


def run(
    workload: Annotated[str, typer.Option(help="The mix of jobs.")] = "facebook",
    duration: Annotated[str, typer.Option(help="How much of the workload's own time to play.")] = "1d",
    compress: Annotated[
        float, typer.Option(metavar="FACTOR", help="How much faster than life; 2880 plays a day in 30s.")
    ] = 2880,
    rate: Annotated[
        float | None,
        typer.Option(metavar="JOBS", help="Submit this many a second, not at the workload's times."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Play this many jobs, in place of --duration.")
    ] = None,
    seed: Annotated[int, typer.Option(help="One seed gives one set of jobs.")] = 1,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Cancel what is left after this long.")
    ] = "1h",
    as_json: JsonFlag = False,
) -> None:
    """Play a workload through the gateway as real jobs, and report on it. Ctrl-C cancels them."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from hostler.loadgen import replay, report, workloads

    for flag, value in (("--compress", compress), ("--rate", rate)):
        if value is not None and not (math.isfinite(value) and value > 0):
            raise UserError(f"{flag} must be more than 0, not {value:g}")
    span_s, timeout_s = _seconds("--duration", duration), _seconds("--timeout", timeout)
    arrivals = workloads.generate(workloads.load(workload), seed, span_s, jobs)
    client = Client()
    nodes = client.nodes()
    plan = replay.plan(arrivals, nodes, compress, rate)
    say(f"Playing {count(len(plan), 'job')}, which arrive over {format_duration(plan[-1].at_s)}.")
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        sent, ended = bar.add_task("submitted", total=len(plan)), bar.add_task("finished", total=len(plan))

        def on_progress(submitted: int, finished: int) -> None:
            bar.update(sent, completed=submitted)
            bar.update(ended, completed=finished)

        played = replay.play(client, plan, timeout_s, on_progress)
    result = report.summarise(workload, played, nodes)
    if as_json:
        print_json(result)
    else:
        _show(result)
    raise typer.Exit(0 if result.succeeded == result.jobs else 1)


def _seconds(flag: str, text: str) -> float:
    try:
        if seconds := parse_duration(text):
            return seconds
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
    raise UserError(f"{flag} must be more than 0s")


def _show(result: "Report") -> None:
    def times(spread: "Spread | None") -> list[str]:
        values = (spread.mean, spread.p50, spread.p99) if spread else ()
        return [f"{v * 1000:.0f}ms" if v < 1 else format_duration(v) for v in values] or ["-"] * 3

    overall = [
        ("submit latency", *times(result.submit_latency_s)),
        ("wait", *times(result.wait_s)),
        ("completion time", *times(result.completion_s)),
    ]
    services = [
        (name, f"{service.succeeded}/{service.jobs}", times(service.wait_s)[0], *times(service.completion_s))
        for name, service in result.services.items()
    ]
    elapsed = format_duration(result.elapsed_s)
    terminal.show(
        terminal.cell(f"Workload {result.workload}: live, {result.gpus}", "bold"),
        f"{result.succeeded} of {count(result.jobs, 'job')} succeeded in {elapsed}.",
        f"Jobs a second: {result.submitted_per_s:.2f} submitted, {result.finished_per_s:.2f} finished.",
        *(terminal.cell(f"  {n} x {why}", "red") for why, n in result.problems.items()),
        "",
        terminal.table(["", "MEAN", "MEDIAN", "P99"], overall),
        "",
        terminal.table(["SERVICE", "SUCCEEDED", "MEAN WAIT", "MEAN COMPLETION", "MEDIAN", "P99"], services),
    )
