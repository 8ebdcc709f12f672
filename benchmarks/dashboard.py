"""The dashboard's queue with 100,000 waiting jobs: `make bench-dashboard`. It needs Chromium."""

import random
import shutil
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

from local import submit_all
from playwright.sync_api import sync_playwright
from targets import row

from hostler.local import trial

JOBS, USERS, TRIES = 100_000, 50, 10
QUERIES = ("", "&offset=99950", "&user=user7", "&name=*-777*")


def measure(title, work):
    """The tries are as far apart as a page's."""
    took_ms = []
    for _ in range(TRIES):
        time.sleep(2)
        began = time.monotonic()
        work()
        took_ms.append(1000 * (time.monotonic() - began))
    row(title, [f"{statistics.median(took_ms):.0f}", f"{max(took_ms):.0f}"])


def main(root):
    with trial.cluster(root, {"n1": ["--emulate-gpus=8"]}, [], end_jobs=False) as client:
        client.drain_node("n1")
        sizes = random.Random(1).choices([1, 1, 1, 2, 4, 8], k=JOBS)
        jobs = (
            {"command": "true", "gpus": g, "user": f"user{n % USERS}", "name": f"sweep-{n}"}
            for n, g in enumerate(sizes)
        )
        submit_all(root, jobs, 32)
        row("", ["median, ms", "slowest"])
        for query in QUERIES:
            asked = urllib.request.Request(f"{client.url}/v1/queue?limit=50{query}")
            asked.add_header("Authorization", f"Bearer {client.token}")
            measure(asked.selector, lambda asked=asked: urllib.request.urlopen(asked).read())
        with sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"{client.url}/#/queue")
            page.get_by_label("Token").fill(client.token)
            page.keyboard.press("Enter")
            page.wait_for_selector("tbody tr")
            measure(
                "the page, until it has its rows", lambda: (page.reload(), page.wait_for_selector("tbody tr"))
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
