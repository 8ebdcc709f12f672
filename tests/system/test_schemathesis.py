"""Requests that are generated from the OpenAPI document, right and wrong, never get a 5xx."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import FOREVER


@pytest.mark.timeout(900)
def test_no_request_is_a_server_error(start):
    cluster = start("--emulate-gpus=2")
    cluster.run(["true"]), cluster.submit(FOREVER, replicas=0), cluster.run(["false"], array="0")
    # Its commands are random text, which must not run. With no agent, none does.
    cluster.client.drain_node("a")
    cluster.client.remove_node("a")
    with cluster.paused("agent"):
        done = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/openapi.json"),
                *("--header", f"Authorization: Bearer {cluster.token}", "--checks", "not_a_server_error"),
                *("--seed=1", "--max-examples=60", "--no-color", "--generation-database=none"),
                *("--exclude-path", "/readyz"),  # which answers 503 to say that there is no node
                *("--suppress-health-check=all", "--request-timeout=90"),
            ],
            cwd=cluster.root,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 1000
    assert "request failed" not in cluster.log_of("gateway")
    assert "request not answered" not in cluster.log_of("admission")
    assert "restarting" not in cluster.said
