"""What users send: the one definition behind validation, the OpenAPI document and the client's types.

A field's `description` says what it means, and its `title` what a right value looks like.
"""

from typing import Annotated, Literal, Required, TypedDict

from msgspec import Meta

from hostler.proto import limits

Preempt = Literal["auto", "suspend", "requeue", "never"]

_Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
_NAME = f"text of 1 to {limits.NAME_CHARS} characters"
_SIZE = "a size such as 16GiB"
_DURATION = "a duration such as 90s, 2h30m or 1-12:00:00"
_SIGNAL = "a signal's name, such as SIGTERM or USR1"


def _whole(least: int, most: int, description: str) -> Meta:
    return Meta(ge=least, le=most, title=f"a whole number from {least} to {most:,}", description=description)


class JobOptions(TypedDict, total=False):
    name: Annotated[_Name, Meta(title=_NAME, description="A label. The default comes from the command.")]
    user: Annotated[_Name, Meta(title=_NAME, description="Whose job it is, for fair shares and for ranking.")]
    team: Annotated[_Name, Meta(title=_NAME, description="The team that the job is counted under.")]
    workdir: Annotated[
        str,
        Meta(
            max_length=limits.PATH_CHARS,
            title=f"an absolute path of at most {limits.PATH_CHARS} characters",
            description="Where the command runs. The default is the job's checkpoint directory.",
        ),
    ]
    env: Annotated[
        dict[str, str],
        Meta(title='names with text values, as in {"LR": "0.1"}', description="Variables for the command."),
    ]
    gpus: Annotated[int, _whole(0, limits.GPUS, "Whole GPUs on each node, all of one model.")]
    gpu_model: Annotated[_Name, Meta(title=_NAME, description="Words of the GPU's name, such as A100.")]
    gpu_memory: Annotated[str, Meta(title=_SIZE, description="A share of one GPU, in place of gpus.")]
    nodes: Annotated[
        int, _whole(1, limits.GANG_NODES, "Nodes that each run the command, all at once or not at all.")
    ]
    cpus: Annotated[
        Annotated[int, Meta(ge=1, le=limits.CPUS)] | Literal["auto"],
        Meta(
            title=f'"auto" or a whole number from 1 to {limits.CPUS:,}',
            description="Cores. The default is auto for a GPU job, and 1 otherwise.",
        ),
    ]
    memory: Annotated[str, Meta(title=_SIZE, description="RAM to book, and to hold the job to.")]
    epochs: Annotated[int, _whole(1, limits.EPOCHS, "The total, where the output does not show it.")]
    progress: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=limits.PATTERN_CHARS,
            title=f"a regular expression of 1 to {limits.PATTERN_CHARS} characters",
            description="Finds progress in a line of output, with groups for what is done and the total.",
        ),
    ]
    preempt: Annotated[
        Preempt,
        Meta(
            title="auto, suspend, requeue or never",
            description="How it makes way for another job: auto, suspend, requeue or never.",
        ),
    ]
    signal: Annotated[
        str,
        Meta(title=_SIGNAL, description="What the job is sent when it is requeued, and at its time limit."),
    ]
    grace: Annotated[str, Meta(title=_DURATION, description="The time between a stop signal and SIGKILL.")]
    time_limit: Annotated[str, Meta(title=_DURATION, description="The longest that an attempt may run.")]
    retries: Annotated[int, _whole(0, limits.RETRIES, "How many more attempts follow a failure.")]


class JobRequest(JobOptions, total=False):
    command: Required[
        Annotated[
            str | list[str],
            Meta(title="a list of text arguments, or one string for the shell", description="What to run."),
        ]
    ]


class CancelRequest(TypedDict, total=False):
    signal: Annotated[str, Meta(title=_SIGNAL, description="What the job is sent. The default is SIGTERM.")]
    grace: Annotated[str, Meta(title=_DURATION, description="The time until SIGKILL, if not the job's own.")]
    force: Annotated[
        bool, Meta(title="true or false", description="Give the job up if its node is silent, unconfirmed.")
    ]
