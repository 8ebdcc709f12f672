"""The report of a simulation, as Chromium lays it out."""

import shutil
from datetime import UTC, datetime

import pytest

from hostler.loadgen.page import render
from hostler.loadgen.simulator.setup import NAMES, Setup
from hostler.loadgen.simulator.study import study
from hostler.loadgen.traces.model import Machine, Trace, TraceJob

MISPLACED_LABELS = """() => [...document.querySelectorAll('.plot')].flatMap(plot => {
    const labels = [...plot.querySelectorAll('text')].map(e => [e.textContent, e.getBoundingClientRect()]);
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const outside = a => a.left < 0 || a.right > innerWidth;
    return labels.filter(([, a]) => outside(a) || labels.some(([, b]) => a !== b && meet(a, b)));
}).map(([text]) => text)"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("neither chromium nor google-chrome is on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    jobs = [
        TraceJob(n * 900, 3 ** (n % 11), 1 << n % 4, user=f"<img src=x>{'w' * 99}{n % 20}", waited_s=n * 60)
        for n in range(60)
    ]
    trace = Trace("w" * 300, "CSV", jobs, {"never started": 2}, datetime(2024, 5, 1, 9, 41, tzinfo=UTC))
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_text(render(study(trace, [Machine(8)] * 2, NAMES, Setup(), [0.3, 1.5])), encoding="utf-8")
    return path


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (600, "light"), (380, "dark")])
def test_it_fits_the_window_and_fetches_nothing(browser, report, width, scheme):
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())
    assert (fetched, complaints) == ([report.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".plot").count() == 6
    assert page.evaluate(MISPLACED_LABELS) == []
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")
