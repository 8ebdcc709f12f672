"""Small pieces of the sentences that Hostler shows to people."""

import difflib
from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(value: object, limit: int = 60) -> str:
    """Somebody's input, made short and harmless enough to repeat in a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def suggest(wrong: str, names: Iterable[str]) -> str:
    """The second half of an "unknown name" message."""
    choices = sorted(names)
    near = difflib.get_close_matches(wrong[:100].lower().replace("-", "_"), choices, n=1, cutoff=0.5)
    return f"did you mean {near[0]!r}?" if near else f"the choices are {', '.join(choices)}"
