"""`hostler submit` and `hostler run`, which take the same job."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import typer
from typer.core import TyperCommand

from hostler.cli import attend, jobfile
from hostler.cli.terminal import JsonFlag, print_json, say
from hostler.client import Client, JobOptions, JobState
from hostler.proto.problems import UserError
from hostler.proto.request import ServiceOptions

_METAVARS = {
    **dict.fromkeys(["gpus", "nodes", "epochs", "retries", "replicas", "peak_replicas"], "N"),
    **dict.fromkeys(["memory", "gpu_memory"], "SIZE"),
    **dict.fromkeys(["grace", "time_limit", "warm_up", "start_limit", "health_limit"], "DURATION"),
    "cpus": "N|auto",
    "workdir": "DIR",
    "progress": "REGEX",
    "array": "INDEXES",
    "after": "ID",
    "constraints": "LABEL=VALUE",
    "daily": "TIME=N,...",
    "health": "PATH|tcp",
    "on_node_loss": "wait|requeue",
}
_ONLY_IN_FILES = ("roles", "steps")
_REPEATABLE = {"after": [], "constraints": ["--constraint"]}
_OF_GROUPS = {"array", "after", "cron", "overlap", "time_zone", *ServiceOptions.__annotations__}
_COMMAND_HELP = "A command and its arguments, after all the flags; or a YAML or JSON job file."
_OTHER_HELP = {
    "workdir": "Where the command runs. The default is the current directory.",
    "user": "For an admin: whose job it is. The default is $HOSTLER_USER, or the token's user.",
}


class Command(TyperCommand):
    """Flags end where the command begins, so `hostler run python -u x.py` needs no `--`.

    They may still follow a job file, as in `hostler submit job.yaml --wait`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        words = self.make_parser(ctx).parse_args(args=list(args))[0].get("command")
        ctx.allow_interspersed_args = (
            isinstance(words, tuple) and bool(words) and jobfile.names_a_file(words[0])
        )
        return super().parse_args(ctx, args)


def _place_of(field: str) -> tuple[bool, bool]:
    """In the help, what is for groups comes last."""
    return field in _OF_GROUPS, field not in ("name", "user", "team")


def _takes_a_job(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's first parameter, the request, by a flag for each field of a job."""

    def parameter(name: str, kind: Any, default: object, declared: Any) -> inspect.Parameter:
        annotation = Annotated[kind, declared]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    hints = get_type_hints(JobOptions, include_extras=True)
    fields = {
        name: hints[name] for name in sorted(hints, key=_place_of) if name not in ("env", *_ONLY_IN_FILES)
    }
    parameters = [
        parameter(
            "command",
            list[str] | None,
            None,
            typer.Argument(metavar="COMMAND", show_default=False, help=_COMMAND_HELP),
        ),
        parameter(
            "file", Path | None, None, typer.Option(help="A job file, YAML or JSON; - is standard input.")
        ),
        parameter(
            "shell", bool, False, typer.Option("--shell", "-c", help="Run the command through the shell.")
        ),
        parameter(
            "env",
            list[str] | None,
            None,
            typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable, or pass on your own."),
        ),
    ]
    for name, hint in fields.items():
        meaning = _OTHER_HELP.get(name, get_args(hint)[-1].description)
        option = typer.Option(
            f"--{name.replace('_', '-')}",
            *_REPEATABLE.get(name, ()),
            metavar=_METAVARS.get(name, "TEXT"),
            help=meaning,
        )
        parameters.append(
            parameter(name, list[str] | None if name in _REPEATABLE else str | None, None, option)
        )
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters += [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        words, file, shell, env = (given.pop(name) for name in ("command", "file", "shell", "env"))
        flags = {name: given.pop(name) for name in fields}
        request = jobfile.build(words or [], file, shell, env or [], flags)
        for warning in jobfile.warnings(request):
            say(f"hostler: warning: {warning}")
        command(request, **given)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


@_takes_a_job
def submit(
    request: dict[str, Any],
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the end, and exit with the job's code.")
    ] = False,
    follow: Annotated[bool, typer.Option("--follow", help="As --wait, and stream the output.")] = False,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Submitting again with this key makes no second job.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Queue a job, and print its id. Ctrl-C leaves the job running."""
    if follow and as_json:
        raise UserError("--follow and --json would both write to standard output; use --wait with --json")
    if wait or follow:
        _check_it_ends(request)
    client = Client()
    job = client.submit(**request, idempotency_key=idempotency_key)
    if not (as_json or follow):
        print(job.id, flush=True)
    if wait or follow:
        say(f"job {job.id} is submitted; Ctrl-C stops waiting, not the job")
        job = attend.follow(client, job.id) if follow else client.wait(job.id)
        attend.say_ending(job, with_last_lines=not follow)
    if as_json:
        print_json(job)
    if wait or follow:
        raise typer.Exit(attend.exit_code(job))


@_takes_a_job
def run(request: dict[str, Any]) -> None:
    """Run a job as if it were local: its output, its exit code, and Ctrl-C."""
    _check_it_ends(request)
    client = Client()
    interrupts = attend.Interrupts(client)
    job_id = client.submit(**request).id
    interrupts.attach(job_id)
    try:
        job = attend.follow(client, job_id)
    except BrokenPipeError:  # as in `hostler run ... | head`
        client.cancel(job_id)
        raise
    if job.state != JobState.SUCCEEDED:
        attend.say_ending(job, with_last_lines=False)
    if job.state == JobState.CANCELLED and interrupts.received:
        raise typer.Exit(128 + interrupts.received[0])
    raise typer.Exit(attend.exit_code(job))


def _check_it_ends(request: dict[str, Any]) -> None:
    if endless := next(
        (name for name in ("replicas", "daily", "cron") if request.get(name) is not None), None
    ):
        raise UserError(
            f"with {endless} it runs until it is cancelled, so use `hostler submit` and do not wait"
        )
