"""The command table, and how errors reach the terminal."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from hostler.cli import cluster, demo, doctor, gpus, groups, history, jobs, loadgen, simulate, submit, teams
from hostler.cli.terminal import say
from hostler.client import HostlerError
from hostler.proto.problems import UserError

# As with `docker run`, so that Hostler's own failure is not taken for a job's exit code 1.
RUN_FAILED = 125

_STYLE: dict[str, Any] = {
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
    "no_args_is_help": True,
}
_HELP = {"help_option_names": ["-h", "--help"]}

app = typer.Typer(add_completion=False, context_settings=_HELP, **_STYLE)
_loadgen = typer.Typer(
    help="Play a trace or a generated load, on a live cluster or a simulated one.", **_STYLE
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hostler {version('hostler')}")
        raise typer.Exit


@app.callback()
def _hostler(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A scheduler for a team's GPU machines.

    Commands find a cluster that `hostler up` runs on this machine, or use HOSTLER_URL and HOSTLER_TOKEN.
    """


app.command()(cluster.up)
app.command(cls=submit.JobCommand)(submit.submit)
app.command(cls=submit.JobCommand)(submit.run)
_COMMANDS: list[Callable[..., None]] = [
    *(jobs.jobs, jobs.show, jobs.logs, jobs.wait, jobs.cancel, groups.rerun, groups.replicas, groups.scale),
    *(jobs.nodes, gpus.gpus, teams.quota, teams.usage, history.history),
]
for _command in _COMMANDS:
    app.command()(_command)
app.command()(doctor.doctor)
app.command()(cluster.agent)
app.command()(cluster.service)
_loadgen.command()(loadgen.run)
_loadgen.command(cls=simulate.Command)(simulate.simulate)
_loadgen.command()(demo.demo)
_loadgen.command()(loadgen.workload)
app.add_typer(_loadgen, name="loadgen")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be beyond the terminal's encoding
    try:
        app(prog_name="hostler")
    except (HostlerError, UserError) as error:
        say(f"hostler: {error}")
        raise SystemExit(RUN_FAILED if sys.argv[1:2] == ["run"] else 1) from None
