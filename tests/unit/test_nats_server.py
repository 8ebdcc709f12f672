"""How `hostler up` chooses and configures its server."""

import platform
from pathlib import Path

import pytest

from hostler.local import nats
from hostler.proto.config import TlsConfig
from hostler.proto.problems import UserError


@pytest.mark.parametrize(
    ("version", "syncs", "warns"),
    [((2, 9, 10), False, True), ((2, 10, 22), True, True), ((2, 10, 23), True, False)],
)
def test_the_ledger_is_synced_where_the_server_can_and_the_user_is_told_where_not(version, syncs, warns):
    server = nats.Server("nats-server", version)
    assert (
        '"sync_interval": "always"' in server.configuration("127.0.0.1", 1, Path("/s"), TlsConfig())
    ) == syncs
    assert (server.warning is not None) == warns


def test_a_program_that_is_no_nats_server_is_refused():
    with pytest.raises(UserError, match="is not a NATS server"):
        nats.find_server("true", print)


@pytest.mark.skipif(Path("/usr/sbin/nats-server").exists(), reason="a server is installed for all users")
def test_off_debian_the_install_command_is_printed(monkeypatch, tmp_path):
    (tmp_path / "dnf").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "fedora"})
    with pytest.raises(UserError, match="Install it with:\n  sudo dnf install nats-server"):
        nats.find_server("", print)
