"""HTML in which a plain string is always text."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Controls, what would reverse the text that follows, and surrogates, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_VOID = ("meta",)
_LONGEST_NAME = 28
_LONGEST_TEXT = 1000


@dataclass(frozen=True)
class Html:
    source: str


Child = Html | str | None


def tag(element: str, /, *children: Child, **attributes: str | float | None) -> Html:
    """`class_` is `class`, and `aria_label` is `aria-label`. Whatever is None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    end = "" if element in _VOID else f"</{element}>"
    return Html(f"<{element}{written}>{joined(*children).source}{end}")


def joined(*children: Child) -> Html:
    return Html("".join(each.source if isinstance(each, Html) else _escaped(each or "") for each in children))


def section(heading: str, *children: Child) -> Html:
    return tag("section", tag("h2", heading), *children)


def note(*children: Child) -> Html:
    return tag("p", *children, class_="note")


def table(caption: str, headings: Sequence[Child], rows: Iterable[Sequence[Child]]) -> Html:
    """The first cell of a row is its heading."""
    head = tag("tr", *(tag("th", each, scope="col") for each in headings))
    body = (tag("tr", tag("th", row[0], scope="row"), *(tag("td", each) for each in row[1:])) for row in rows)
    whole = tag("table", tag("thead", head), tag("tbody", *body), aria_label=caption)
    return tag("figure", tag("figcaption", caption), tag("div", whole, class_="scroll", tabindex=0))


def clipped(text: str, most: int = _LONGEST_TEXT) -> str:
    """Without its middle, since long names tend to differ at one end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def user(name: str) -> Html:
    short = clipped(name, _LONGEST_NAME)
    return tag("bdi", short, title=None if short == name else clipped(name, 200))


def percent(share: float) -> str:
    """As a length in SVG."""
    return f"{round(100 * share, 2):g}%"


def _escaped(text: str) -> str:
    return html.escape(_UNPRINTABLE.sub("\ufffd", text))
