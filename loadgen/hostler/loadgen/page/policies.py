"""How a policy is named and drawn, which is the same all over the page."""

from collections.abc import Iterable

from hostler.loadgen.page.markup import Html, tag
from hostler.loadgen.simulator.results import RECORDED, Figures, Summary
from hostler.loadgen.simulator.setup import ORACLE

MEANINGS = {
    RECORDED: "What the trace says really happened, on the cluster it came from. It is not simulated.",
    "fifo": "First come, first served, in one strict queue with no backfill.",
    "tiresias": "Jobs that have had little GPU time so far go first.",
    "elas": "Jobs that have had little GPU time, and progress quickly, go first.",
    "elas-plus": "Hostler's default: jobs with the least work left, judged by their progress, go first.",
    ORACLE: "No real policy: it ranks jobs by their true run times. That is a rough bound, not an optimum.",
}


def summaries(figures: Figures) -> dict[str, Summary]:
    return ({RECORDED: figures.recorded} if figures.recorded else {}) | figures.policies


def label(policy: str) -> str:
    return f"{policy} (bound)" if policy == ORACLE else policy


def in_prose(policy: str) -> str:
    return {RECORDED: "the recorded history", ORACLE: "the oracle bound"}.get(policy, policy)


def paint(policy: str) -> str:
    """The class that has its colour and its dashes."""
    return f"policy-{policy}"


def key(policy: str) -> Html:
    stroke = tag("line", x1=0, x2=26, y1=5, y2=5, class_=f"line {paint(policy)}")
    return tag(
        "span", tag("svg", stroke, width=26, height=10, aria_hidden="true"), label(policy), class_="key"
    )


def legend(policies: Iterable[str]) -> Html:
    return tag("p", *map(key, policies), class_="legend")
