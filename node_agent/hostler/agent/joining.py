"""What an agent remembers of the cluster that it was invited to."""

import os
from pathlib import Path

from hostler.agent.members import unsettled
from hostler.proto import config as settings
from hostler.proto.config import AgentConfig, Config
from hostler.proto.files import write_atomically
from hostler.proto.home import state_home
from hostler.proto.invitation import Invitation
from hostler.proto.problems import UserError

# Users' jobs must reach their own directories, which they could not under root's home.
_ROOTS_HOME = Path("/var/lib/hostler-agent")
_FILE = "invitation"


def home_of(config: AgentConfig, joining: bool = False) -> Path:
    roots = os.geteuid() == 0 and (joining or (_ROOTS_HOME / _FILE).exists())
    return Path(config.dir or (_ROOTS_HOME if roots else state_home() / "agent")).absolute()


def join(code: str, config: AgentConfig) -> Path:
    invitation, home = Invitation.parse(code), home_of(config, joining=True)
    if config.name not in ("", invitation.name):
        raise UserError(f"--join: that code is for the node {invitation.name}, not for {config.name}")
    if (before := home_of(config)) != home and unsettled(before / "members"):
        raise UserError(f"--join: this machine still has jobs in {before}; keep them with --dir {before}")
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in (("password", invitation.password), ("ca.pem", invitation.ca), (_FILE, invitation)):
            write_atomically(home / name, f"{text}\n".encode(), durable=True)
    except OSError as error:
        raise UserError(f"agent.dir: cannot use {home}: {error.strerror}") from None
    return home


def defaults(config: Config) -> Config:
    """For the settings of an agent that has joined. As root, it takes its machine to be shared."""
    home = home_of(config.agent)
    if not os.access(home / _FILE, os.R_OK):
        return Config()
    invitation, config = Invitation.parse((home / _FILE).read_text()), Config()
    for name, value in {
        "bus.url": invitation.url,
        "bus.user": invitation.user,
        "bus.password_file": str(home / "password"),
        "bus.ca_file": str(home / "ca.pem") if invitation.ca else "",
        "agent.name": invitation.name,
        "agent.run_as": "user" if os.geteuid() == 0 else "auto",
    }.items():
        config = settings.replace(config, name, value)
    return config
