"""The page as a whole."""

from importlib import resources

from hostler.loadgen.page import groups, summary
from hostler.loadgen.page.distributions import distributions
from hostler.loadgen.page.duels import duels
from hostler.loadgen.page.markup import Html, clipped, section, tag
from hostler.loadgen.page.sweep import sweep
from hostler.loadgen.page.timeline import timeline
from hostler.loadgen.simulator import results

_ALLOWED = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"


def render(study: results.Study) -> str:
    figures = results.figures(study)
    body = tag(
        "main",
        summary.header(figures),
        summary.overview(figures),
        distributions(study),
        timeline(study),
        groups.by_size(figures),
        groups.by_user(study, figures),
        duels(study, figures),
        sweep(figures),
        section("Assumptions", tag("ul", *(tag("li", clipped(each)) for each in study.assumptions))),
    )
    return f"<!DOCTYPE html>\n{tag('html', _head(study.trace), tag('body', body), lang='en').source}\n"


def _head(trace: str) -> Html:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_ALLOWED),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{clipped(trace, 120)}, simulated by Hostler"),
        tag("style", Html(style)),
    )
