"""Makes one request out of a job file, flags and the caller's surroundings."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler.proto import limits
from hostler.proto.documents import read_json, read_yaml
from hostler.proto.problems import RefusedError, UserError
from hostler.proto.text import quoted

_SUFFIXES = (".yaml", ".yml", ".json")
_SCRIPT_HEAD_BYTES = 8192


def build(
    words: Sequence[str], file: Path | None, shell: bool, variables: Sequence[str], flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Flags win over the file. Admission checks the result, so no rule about fields is repeated here."""
    if file is None and words and not shell and names_a_file(words[0]):
        if len(words) > 1:
            raise UserError(f"give one job file; to replace its command, use --file {words[0]} -- COMMAND")
        file, words = Path(words[0]), []
    request = {} if file is None else _read(file)
    if shell and len(words) > 1:
        raise UserError("--shell takes the whole line as one argument, so put it in quotes")
    if words:
        request["command"] = words[0] if shell else list(words)
    elif file is None:
        raise UserError("name a command, as in `-- python train.py`, or a job file")
    request.setdefault("command", None)
    if user := os.environ.get("HOSTLER_USER"):
        request.setdefault("user", user)
    try:
        steps = request["steps"].values() if isinstance(request.get("steps"), dict) else ()
        for part in (each for each in (request, *steps) if isinstance(each, dict)):
            if isinstance(workdir := part.get("workdir"), str) and file is not None:
                part["workdir"] = os.path.abspath(file.parent / os.path.expanduser(workdir))
        request |= {name: value for name, value in flags.items() if value not in (None, [])}
        if flags.get("workdir") is not None or request.get("workdir") is None:
            request["workdir"] = os.path.abspath(flags.get("workdir") or ".")
    except FileNotFoundError:
        raise UserError("the current directory no longer exists") from None
    if isinstance(env := request.get("env") or {}, dict):
        path = {"PATH": os.environ["PATH"]} if "PATH" in os.environ else {}
        request["env"] = path | env | dict(map(_variable, variables))
    return request


def warnings(request: Mapping[str, Any]) -> Iterator[str]:
    """Habits from Slurm that would otherwise go wrong quietly, or only once the job's turn comes."""
    if request.get("signal") and not any(
        map(request.get, ("preempt", "time_limit", "steps", "replicas", "daily"))
    ):
        yield "the signal will not be sent; to be requeued by it, add --preempt requeue"
    words, workdir = request["command"], request["workdir"]
    if not (isinstance(words, list) and words and isinstance(workdir, str)):
        return
    for position, word in enumerate(map(str, words[:2])):
        path = os.path.join(workdir, word)
        if os.path.isfile(path):
            if position == 0 and "/" not in word and not shutil.which(word):
                yield f"{word} is a file here but not on PATH; write ./{word} or bash {word}"
            with contextlib.suppress(OSError), open(path, "rb") as script:
                if b"\n#SBATCH" in b"\n" + script.read(_SCRIPT_HEAD_BYTES):
                    yield f"the #SBATCH lines of {word} are not read; give them as flags, such as --gpus"


def names_a_file(word: str) -> bool:
    return word.lower().endswith(_SUFFIXES) and (" " not in word or os.path.exists(word))


def _read(file: Path) -> dict[str, Any]:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
            data = source.read(limits.BODY_BYTES + 1)
        document = read_json(data) if file.suffix.lower() == ".json" else read_yaml(data)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    except RefusedError as error:
        raise UserError(f"{file}: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{file} must hold one job's fields, such as `command: python train.py`")
    for name in ("self", "idempotency_key"):  # they would be taken for arguments of Client.submit
        if name in document:
            raise UserError(f"{file}: unknown field {name!r}")
    return document


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise UserError(f"--env: {quoted(name)} is not set here; give it a value as NAME=VALUE")
    return name, value if equals else os.environ[name]
