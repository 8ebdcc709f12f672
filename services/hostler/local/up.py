"""`hostler up`: NATS, the five services and one agent, in the foreground."""

import contextlib
import hashlib
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hostler.agent import cgroups, setup
from hostler.agent.directory import Brief, Status
from hostler.agent.members import unsettled
from hostler.client import Client, HostlerError
from hostler.local import credentials, nats
from hostler.local.supervisor import Supervisor
from hostler.proto import config as settings
from hostler.proto.config import Config
from hostler.proto.files import try_lock, write_atomically
from hostler.proto.home import ClusterDir, signposts
from hostler.proto.problems import UserError
from hostler.proto.subjects import SERVICES
from hostler.proto.text import count

_TEND_EVERY_S = 0.25
_LOCK_WITHIN_S = 6.0
_SAY_WHY_AFTER_S = 20.0
# Below jobs' ports and the ephemeral range, so that nothing takes the port while its server restarts.
_PORTS = range(20000, 29500)

Say = Callable[[str], None]


def up(directory: ClusterDir, config: Config, say: Say, on_ready: Callable[[Client], None]) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP. Jobs run on."""
    server = nats.find_server(config.nats.server, say)
    lock = _claim(directory)
    config = _prepare(directory, config, server)
    if server.warning:
        say(server.warning)
    stopped: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: stopped.append(number))
    cgroups.step_aside()
    supervisor = Supervisor(directory, lock, say)
    client = Client(directory.url.read_text().strip(), directory.token.read_text().strip(), retry_s=0)
    try:
        with _signpost(directory):
            supervisor.start("nats", [server.path, "--config", str(directory.run / "nats.conf")])
            for name in (*SERVICES, "agent"):
                file = directory.run / ("agent.toml" if name == "agent" else "services.toml")
                supervisor.start(name, [sys.executable, "-P", "-m", f"hostler.{name}", "--config", str(file)])
            ready, say_why_at = False, time.monotonic() + _SAY_WHY_AFTER_S
            while not stopped:
                if not ready:
                    if failure := supervisor.first_failure():
                        raise UserError(failure)
                    if (why := client.not_ready() or _own_node_not_ready(client, config)) is None:
                        with contextlib.suppress(HostlerError):
                            on_ready(client)
                            ready = True
                    elif time.monotonic() > say_why_at:
                        say(f"Not ready yet: {why}")
                        say_why_at += _SAY_WHY_AFTER_S
                supervisor.tend()
                time.sleep(_TEND_EVERY_S if ready else 0.05)
    finally:
        supervisor.stop([*SERVICES, "agent"])
        supervisor.stop(["nats"])
    say(_farewell(directory, config))


def _own_node_not_ready(client: Client, config: Config) -> str | None:
    """Another machine's agent is enough for /readyz, but not for us."""
    name = setup.kept_name(Path(config.agent.dir))
    try:
        return next((node.reason for node in client.nodes() if node.name == name), "its agent has not joined")
    except HostlerError as error:
        return str(error)


def _claim(directory: ClusterDir) -> int:
    try:
        for path in (directory.path, directory.run, directory.logs, directory.nats, directory.secrets):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The children of a `hostler up` that was killed take a moment to follow it.
        deadline = time.monotonic() + _LOCK_WITHIN_S
        while (lock := try_lock(directory.lock)) is None:
            if time.monotonic() > deadline:
                raise UserError(
                    f"a cluster is already running in {directory.path}; use it, or pass another --dir"
                )
            time.sleep(0.05)
    except OSError as error:
        raise UserError(f"cannot use {directory.path}: {error.strerror}") from None
    return lock


def _prepare(directory: ClusterDir, config: Config, server: nats.Server) -> Config:
    """Writes all that the children read, so that editing the user's file cannot break a restart."""
    gateway_host, nats_host = config.gateway.host, config.nats.host
    remembered = directory.nats / "port"  # other agents find the bus where they left it
    earlier = (
        [int(text) for text in remembered.read_text().split() if text.isdigit()]
        if remembered.exists()
        else []
    )
    nats_port = _free_port(nats_host, config.nats.port, earlier, "nats.port")
    gateway_port = _free_port(gateway_host, config.gateway.port, [], "--port", taken=nats_port)
    write_atomically(remembered, b"%d\n" % nats_port)
    token_file = Path(config.gateway.token_file or directory.token).absolute()
    write_atomically(directory.token, f"{credentials.ensure_secret(token_file)}\n".encode(), durable=True)
    for name, value in {
        "bus.url": f"nats://{_address(nats_host, nats_port)}",
        "gateway.port": gateway_port,
        "gateway.token_file": str(directory.token),
        "agent.address": config.agent.address or _reachable_at(nats_host),
        "agent.dir": os.path.abspath(config.agent.dir or directory.agent),
    }.items():
        config = settings.replace(config, name, value)
    passwords = {
        "services": directory.secrets / "service-password",
        "agent": directory.secrets / "agent-password",
    }
    users = credentials.nats_users(passwords["services"], passwords["agent"])
    files = {"nats.conf": server.configuration(nats_host, nats_port, directory.nats, users)}
    for name, path in passwords.items():
        files[f"{name}.toml"] = settings.dump(settings.replace(config, "bus.password_file", str(path)))
    for name, text in files.items():
        write_atomically(directory.run / name, text.encode())
    write_atomically(directory.url, f"http://{_address(gateway_host, gateway_port)}\n".encode())
    return config


def _free_port(host: str, asked: int, preferred: Iterable[int], setting: str, taken: int = 0) -> int:
    failure = None
    for port in [asked] if asked else [*preferred, *random.sample(_PORTS, 50)]:
        try:
            socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            ).close()
        except OSError as error:
            failure = f"cannot listen on {host}:{port} ({os.strerror(error.errno or 0)})"
        else:
            if port != taken:
                return port
    raise UserError(f"{failure or f'NATS has port {asked}'}; choose another with {setting}")


def _reachable_at(host: str) -> str:
    """Our own agent meets NATS on loopback, where the members of a gang on other machines cannot meet it."""
    return socket.gethostname() if host in ("", "0.0.0.0", "::") else ""


def _address(host: str, port: int) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def _signpost(directory: ClusterDir) -> Iterator[None]:
    """Lets the client find this cluster. With a read-only home, HOSTLER_DIR does that."""
    link = signposts() / hashlib.sha256(os.fsencode(directory.path)).hexdigest()[:16]
    with contextlib.suppress(OSError):
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(directory.path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            link.unlink()


def _farewell(directory: ClusterDir, config: Config) -> str:
    running = {}
    for member in unsettled(Path(config.agent.dir) / "members"):
        deadline = time.monotonic() + 2  # a shim that has only just started has no status yet
        while member.shim_alive and not member.has_started and time.monotonic() < deadline:
            time.sleep(0.02)
        if member.shim_alive and (brief := member.read(Brief)) and (status := member.read(Status)):
            running[brief.launch.job] = status.shim_pid
    if not running:
        return (
            f"Stopped. No job is running on this machine. The queue and history are kept in {directory.path}."
        )
    jobs = sorted(running)
    ids, pids = " ".join(map(str, jobs)), " ".join(str(running[job]) for job in jobs)
    return (
        f"Stopped, but {count(len(jobs), 'job')} still running on this machine: {ids}\n"
        "  Starting the cluster again, with the same command, takes them up.\n"
        f"  To end them then:  hostler cancel {ids}\n"
        f"  To end them now:   kill -INT {pids}"
    )
