"""What `hostler up` starts, and when it refuses to."""

import socket
import stat
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import PARTS


def test_it_listens_on_loopback_only_and_keeps_its_secrets_private(cluster):
    listening = [
        connection.laddr.ip
        for name in PARTS
        for connection in psutil.Process(cluster.pid(name)).net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1", "127.0.0.1"]
    assert len({cluster.pid(name) for name in PARTS}) == 7
    for path in [
        cluster.dir / "token",
        cluster.dir / "run/nats.conf",
        cluster.dir / "run/users.conf",
        *filter(Path.is_file, (cluster.dir / "secrets").rglob("*")),
    ]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_second_in_one_directory_is_refused(cluster):
    result = cluster.cli("up", "--dir", cluster.dir, "--port", "0")
    assert result.returncode == 1
    assert "a cluster is already running" in result.stderr
    assert cluster.run(["true"]).state == "succeeded"


def test_a_port_in_use_is_named(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cluster.cli("up", "--dir", tmp_path, "--port", taken.getsockname()[1])
    assert "(Address already in use); choose another with --port" in result.stderr


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("nats.server=/no/where", "is not an executable file"),
        ("agent.dir=/dev/null/x", "agent.dir: cannot use"),
        ("agent.checkpoint_root=/dev/null/x", "agent.checkpoint_root: cannot write"),
    ],
)
def test_a_part_that_cannot_start_stops_it_with_the_reason(cluster, tmp_path, setting, says):
    result = cluster.cli("up", "--dir", tmp_path, "--port", "0", "--set", setting)
    assert result.returncode == 1
    assert says in result.stderr
    assert not list(tmp_path.glob("run/*.pid"))
