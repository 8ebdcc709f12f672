"""Lines and bars. Places are percentages, so a chart fits any width and its text keeps its size."""

from collections.abc import Iterator, Mapping, Sequence

from hostler.loadgen.page.axes import Axis
from hostler.loadgen.page.markup import Html, percent, tag
from hostler.loadgen.page.policies import legend, paint

Points = Sequence[tuple[float, float]]
_GRID = 1000


def lines(
    caption: str,
    x: Axis,
    y: Axis,
    series: Mapping[str, Points],
    *,
    dots: bool = False,
    mark: tuple[float, str] | None = None,
) -> Html:
    """A line for each policy. `mark` names one place along `x`."""
    curves = tag(
        "svg",
        *(_curve(policy, [(x.place(a), y.place(b)) for a, b in points]) for policy, points in series.items()),
        viewBox=f"0 0 {_GRID} {_GRID}",
        preserveAspectRatio="none",
    )
    spots = (
        tag("circle", cx=percent(x.place(a)), cy=percent(1 - y.place(b)), r=3.5, class_=paint(policy))
        for policy, points in (series.items() if dots else ())
        for a, b in points
    )
    marked = _mark(x.place(mark[0]), mark[1]) if mark else ()
    plot = tag("svg", *_grid(x, y), *marked, curves, *spots, role="img", aria_label=caption)
    return tag("figure", tag("figcaption", caption), legend(series), tag("div", plot, class_="plot"))


def bar(*parts: tuple[str, float]) -> Html:
    """Each part is a class, and its share of the width."""
    rects, at = [], 0.0
    for class_, share in parts:
        rects.append(tag("rect", x=percent(at), width=percent(share), height="100%", class_=class_))
        at += share
    return tag("svg", *rects, class_="bar", aria_hidden="true")


def _curve(policy: str, places: Points) -> Html:
    points = " ".join(f"{round(across * _GRID)},{round((1 - up) * _GRID)}" for across, up in places)
    return tag("polyline", points=points, class_=f"line {paint(policy)}")


def _grid(x: Axis, y: Axis) -> Iterator[Html]:
    for value, text in y.ticks:
        at = percent(1 - y.place(value))
        yield tag("line", x1=0, x2="100%", y1=at, y2=at, class_="grid")
        yield tag("text", text, x=-8, y=at, dy=4, text_anchor="end")
    crowded = sum(len(text) + 2 for _, text in x.ticks) > 36 or len(x.ticks) > 5
    for number, (value, text) in enumerate(x.ticks):
        at, spare = percent(x.place(value)), "spare" if crowded and number % 2 else None
        yield tag("line", x1=at, x2=at, y1=0, y2="100%", class_="grid")
        yield tag("text", text, x=at, y="100%", dy=18, text_anchor="middle", class_=spare)
    yield tag("text", x.title, x="50%", y="100%", dy=38, text_anchor="middle")


def _mark(place: float, text: str) -> Iterator[Html]:
    at = percent(place)
    yield tag("line", x1=at, x2=at, y1=-4, y2="100%", class_="mark")
    anchor = "start" if place < 0.2 else "end" if place > 0.8 else "middle"
    yield tag("text", text, x=at, y=-8, text_anchor=anchor)
