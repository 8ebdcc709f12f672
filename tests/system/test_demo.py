import re
import subprocess

import psutil
import pytest

from tests.support.cluster import HOSTLER


@pytest.mark.timeout(400)
def test_the_demo_plays_a_day_reports_and_leaves_no_process():
    done = subprocess.run([HOSTLER, "loadgen", "demo", "--in", "60s"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"news-feed +5 to 12 ", done.stdout)
    assert int(re.search(r"(\d+) of \d+ jobs succeeded", done.stdout)[1]) > 30
    root = re.search(r"HOSTLER_DIR=(\S+)/cluster", done.stderr)[1]
    assert not [p.info for p in psutil.process_iter(["cmdline"]) if root in " ".join(p.info["cmdline"] or ())]
