"""The files in deploy/monitoring, in a real Prometheus that scrapes a real cluster."""

import json
import shutil
import socket
import subprocess
from urllib.parse import urlencode

import pytest

from tests.support.cluster import FOREVER, REPO, request, until


@pytest.mark.timeout(300)
def test_every_panel_has_data_and_an_alert_notices_a_service_that_is_away(start, tmp_path):
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus")
    cluster = start("--emulate-gpus=1")
    cluster.submit(FOREVER, gpus=1), cluster.submit(FOREVER, replicas=0)
    gateway, files = (
        cluster.url.removeprefix("http://"),
        shutil.copytree(REPO / "deploy/monitoring", tmp_path / "m"),
    )
    (files / "token").write_text(cluster.client.create_token("prometheus").token)
    config = files / "prometheus.yaml"
    config.write_text(config.read_text().replace("127.0.0.1:8470", gateway).replace("30s", "2s"))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    flags = [
        f"--config.file={config}",
        f"--web.listen-address={address}",
        f"--storage.tsdb.path={tmp_path}/db",
    ]
    cluster.extras.append(subprocess.Popen(["prometheus", *flags]))

    def ask(route, **query):
        try:
            answer = request(f"http://{address}", "GET", f"/api/v1/{route}?{urlencode(query)}")
        except ConnectionError:
            return None
        assert answer.status in (200, 503), answer.body
        return answer.json["data"] if answer.status == 200 else None

    for panel in json.loads((files / "grafana.json").read_text())["panels"]:
        for query in (target["expr"].replace("$gateway", gateway) for target in panel["targets"]):
            until(lambda query=query: (ask("query", query=query) or {}).get("result"), query)
    until(
        lambda: {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"},
        lambda: ask("rules"),
    )

    def alerts():
        found = (each["labels"] for each in ask("alerts")["alerts"] if each["labels"]["severity"] != "info")
        return [(each["alertname"], each.get("part")) for each in found]

    until(lambda: alerts() == [], alerts)
    with cluster.paused("ranker"):
        until(lambda: alerts() == [("HostlerServiceDown", "ranker")], alerts)
