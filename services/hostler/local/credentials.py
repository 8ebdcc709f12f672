"""Generates a cluster's secrets on its first start, and the NATS configuration that holds them.

`python -m hostler.local.credentials DIRECTORY` does it for deploy/compose.yaml.
"""

import json
import secrets
import sys
from pathlib import Path

from hostler.bus.connection import AGENT_USER, SERVICE_USER
from hostler.proto import subjects
from hostler.proto.files import write_atomically


def ensure_secret(path: Path) -> str:
    if not path.exists() or not path.read_text().strip():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, f"{secrets.token_hex(32)}\n".encode(), durable=True)
    return path.read_text().strip()


def nats_users(service_password: Path, agent_password: Path) -> str:
    """The `authorization` block. An agent can reach neither the ledger nor the JetStream API."""
    users = [
        {"user": SERVICE_USER, "password": ensure_secret(service_password)},
        {
            "user": AGENT_USER,
            "password": ensure_secret(agent_password),
            "permissions": {"publish": [subjects.FROM_NODES], "subscribe": [subjects.TO_NODES]},
        },
    ]
    return f"authorization: {json.dumps({'users': users}, indent=2)}\n"


def main() -> None:
    """Each folder is a volume of its own, which only those who need it mount."""
    root = Path(sys.argv[1])
    ensure_secret(root / "gateway/token")
    users = nats_users(root / "service/password", root / "agent/password")
    write_atomically(root / "nats/users.conf", users.encode(), durable=True)


if __name__ == "__main__":
    main()
