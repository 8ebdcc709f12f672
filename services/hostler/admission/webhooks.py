"""Which addresses a job's webhook may have, and what is sent there."""

import html
import re

from hostler.ledger.entries import Entry, Group
from hostler.ledger.state import Job, State
from hostler.proto.problems import RefusedError
from hostler.proto.text import listed
from hostler.proto.urls import parse_url

# A webhook's address is often its secret, so it is stored as variables are, under this name.
URL = "url"


def check(url: str, allowed: str) -> None:
    """Against `admission.webhooks`: the same scheme, host and port, and a path at or below the one there."""
    try:
        origin, path = parse_url(url)
    except ValueError as error:
        raise RefusedError(f"webhook: {error}", "webhook") from None
    prefixes = [parse_url(each) for each in re.findall(r"[^,\s]+", allowed)]
    if not any(origin == theirs and f"{path}/".startswith(f"{top.rstrip('/')}/") for theirs, top in prefixes):
        some = listed("origin", sorted({theirs for theirs, _ in prefixes}))
        detail = f"webhook: the admin has not allowed this address; admission.webhooks has {some}"
        raise RefusedError(detail, "webhook", 403)


def news_of(state: State, entry: Entry) -> dict[str, object]:
    """`text` is for a chat's incoming webhook, where a name must not become a link or a mention."""
    culprit = entry
    while isinstance(culprit, Group) and culprit.culprit in state.entries:
        culprit = state.entries[culprit.culprit or 0]
    outcome = culprit.attempts[-1].outcome if isinstance(culprit, Job) and culprit.attempts else None
    text = html.escape(f"{entry.title} {entry.state}: {entry.ending}", quote=False)
    return {
        "id": entry.id,
        "kind": entry.kind,
        "name": entry.spec.name,
        "user": entry.spec.user,
        "team": entry.spec.team,
        "state": entry.state.value,
        "reason": entry.ending,
        "exit_code": outcome.code if outcome else 0 if entry.is_done else None,
        "text": re.sub(r"([@\]])", "\\1\u200b", text),
    }
