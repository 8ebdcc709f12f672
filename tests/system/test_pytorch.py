"""The README's training run."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.cluster import REPO, until


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch: make torch")
@pytest.mark.timeout(600)
def test_epochs_advance_in_hostler_jobs_and_the_result_can_be_read(cluster):
    job_id = int(cluster.cli("submit", "examples/train.yaml", cwd=REPO).stdout)
    seen = set()

    def ended():
        row = re.search(
            rf"^{job_id} +spirals +(\w+) +- +(?:(\d+)/20)?", cluster.cli("jobs").stdout, re.MULTILINE
        )
        seen.add(row[2] if row[1] == "running" else None)
        return row[1] not in ("pending", "running")

    until(ended, timeout_s=500)
    output = cluster.cli("logs", job_id).stdout
    assert cluster.client.job(job_id).state == "succeeded", output
    assert len(seen - {None}) >= 2
    accuracy, weights = re.search(r"Test accuracy ([\d.]+)%; the weights are in (.+)", output).groups()
    assert float(accuracy) > 95
    assert Path(weights).stat().st_size > 60_000
