"""Generates a cluster's secrets on its first start, and the NATS configuration that holds them.

`python -m hostler.local.credentials DIRECTORY NODE...` does it for the compose files in deploy/.
"""

import json
import os
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path

from hostler.bus.connection import AGENT_USER, SERVICE_USER
from hostler.proto import subjects
from hostler.proto.config import NatsConfig
from hostler.proto.files import write_atomically
from hostler.proto.home import ClusterDir


def ensure_secret(path: Path) -> str:
    if not path.exists() or not path.read_text().strip():
        renew_secret(path)
    return path.read_text().strip()


def renew_secret(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, f"{secrets.token_hex(32)}\n".encode(), durable=True)


def node_user(name: str) -> str:
    return f"{AGENT_USER}-{name}"


def write_users(directory: ClusterDir, config: NatsConfig) -> None:
    """For the server of `hostler up`, which reads it as it starts and on SIGHUP."""
    nodes = {path.name: path for path in sorted(directory.node_passwords.glob("[!.]*"))}
    shared = directory.shared_password if config.shared_password else None
    write_atomically(directory.users, _users(directory.service_password, nodes, shared))


def _users(service: Path, nodes: Mapping[str, Path], shared: Path | None) -> bytes:
    """The `authorization` block. No agent can reach the ledger or the JetStream API.

    With its own password an agent can speak and listen only as itself. With the `shared` one, as any.
    """
    agents = {node_user(name): (name, path) for name, path in nodes.items()}
    users: list[object] = [{"user": SERVICE_USER, "password": ensure_secret(service)}]
    for user, (name, path) in (agents | ({AGENT_USER: ("*", shared)} if shared else {})).items():
        permissions = {"publish": [subjects.from_node(name)], "subscribe": [subjects.to_node(name)]}
        users.append({"user": user, "password": ensure_secret(path), "permissions": permissions})
    return f"authorization: {json.dumps({'users': users}, indent=2)}\n".encode()


def main() -> None:
    """Each folder is a volume of its own, which only those who need it mount."""
    root = Path(sys.argv[1])
    ensure_secret(root / "gateway/token")
    nodes = {name: root / "nodes" / name / "password" for name in sys.argv[2:]}
    users = _users(root / "service/password", nodes, root / "agent/password")
    write_atomically(root / "nats/users.conf", users, durable=True)
    routes = {"user": "route", "password": ensure_secret(root / "nats/route-password")}
    servers = [f"nats://route:{routes['password']}@nats-{number}:6222" for number in (1, 2, 3)]
    cluster = f"authorization: {json.dumps(routes)}\nroutes: {json.dumps(servers)}\n"
    write_atomically(root / "nats/routes.conf", cluster.encode(), durable=True)
    if os.geteuid() == 0:  # a new node's volume is root's
        owner = (root / "service").stat()
        for path in root.rglob("*"):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


if __name__ == "__main__":
    main()
