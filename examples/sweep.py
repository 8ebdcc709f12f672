"""Submits three jobs from Python, and collects what they print: python examples/sweep.py"""

from hostler.client import Client

client = Client()
jobs = [
    client.submit("echo trained with a learning rate of $LR", name=f"lr-{rate}", env={"LR": rate}, gpus=1)
    for rate in ("0.1", "0.01", "0.001")
]
for job in jobs:
    ended = client.wait(job.id)
    print(ended.name, ended.state, b"".join(client.logs(job.id)).decode().strip())
