"""Containment without cgroups. tests/system runs the same checks with them."""

import pytest

from tests.support.cluster import Cluster
from tests.support.containment import Containment
from tests.support.programs import QUICK


@pytest.fixture(scope="module")
def contained(tmp_path_factory):
    cluster = Cluster(
        tmp_path_factory.mktemp("up"), "--emulate-gpus", "1", "--set", "agent.containment=subreaper", *QUICK
    )
    try:
        assert cluster.start().client.nodes()[0].containment == "subreaper"
        yield cluster
    finally:
        cluster.close()


class TestSubreaper(Containment):
    pass
