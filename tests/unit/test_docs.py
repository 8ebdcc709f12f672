"""The manual names what the code has."""

import re

import pytest

from hostler.gateway.routes import ROUTES
from hostler.proto import config
from hostler.proto.request import JobRequest
from tests.support.cluster import REPO


def rows(page):
    return re.findall(r"^\| `([^`]+)` \| ?`?([^|`]*)`? ?\|", (REPO / "docs" / page).read_text(), re.MULTILINE)


def test_every_setting_is_listed_with_its_default():
    listed = dict(rows("configuration.md"))
    assert list(listed) == list(config.SETTINGS)
    assert config.load(None, [f"{name}={default}" for name, default in listed.items()]) == config.Config()


def test_every_route_and_its_parameters_are_listed():
    listed = {name for name, _ in re.findall(r"`((GET|POST) /[^`]*)`", (REPO / "docs/api.md").read_text())}
    queries = ("&".join(f"{name}=" for name in route.query) for route in ROUTES)
    assert listed == {
        f"{r.method} {r.path}?{query}".rstrip("?") for r, query in zip(ROUTES, queries, strict=True)
    }


def test_every_field_of_a_job_is_listed():
    tables = (REPO / "docs/jobs.md").read_text() + (REPO / "docs/services.md").read_text()
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`[^|]+)\|", tables, re.MULTILINE)))
    assert set(JobRequest.__annotations__) <= set(listed)


@pytest.mark.parametrize("page", [*REPO.glob("*.md"), *REPO.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            heading.lower().replace(" ", "-").translate(dict.fromkeys(b".'")) for heading in headings
        ]
