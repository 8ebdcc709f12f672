"""Runs one service or agent as a process: its arguments, logs, signals and health file."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog
import uvloop

from hostler.bus.connection import SERVICE_USER, Bus
from hostler.proto.config import Config, LogConfig, load
from hostler.proto.problems import UserError

log = structlog.get_logger()

_STOP_WITHIN_S = 5
_HEALTH_EVERY_S = 2


class Process:
    """What a service is given. It calls `ready` once it does its job."""

    def __init__(self, config: Config, bus: Bus, tasks: asyncio.TaskGroup) -> None:
        self.config = config
        self.bus = bus
        self.tasks = tasks
        self.is_ready = False

    def ready(self) -> None:
        self.is_ready = True
        log.info("ready")


Serve = Callable[[Process], Awaitable[None]]


def main(name: str, serve: Serve, user: str = SERVICE_USER) -> None:
    """The body of `python -m hostler.NAME`."""
    parser = argparse.ArgumentParser(prog=f"hostler {name}")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    try:
        config = load(arguments.config, arguments.set)
        _configure_logs(name, config.log)
        uvloop.run(_run(name, serve, user, config))
    except* UserError as errors:
        print(f"hostler {name}: {errors.exceptions[0]}", file=sys.stderr)
        raise SystemExit(1) from None


async def _run(name: str, serve: Serve, user: str, config: Config) -> None:
    running = asyncio.current_task()
    assert running is not None

    def stop() -> None:
        # nats-py can swallow a cancellation. Every part is built to be killed, so that is the fallback.
        last_resort = threading.Timer(_STOP_WITHIN_S, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()
        running.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        async with Bus.open(config.bus, user, name) as bus, asyncio.TaskGroup() as tasks:
            process = Process(config, bus, tasks)
            tasks.create_task(_watch_health(process))
            await serve(process)
    log.info("stopped")


async def _watch_health(process: Process) -> None:
    path = process.config.log.health_file
    while not process.bus.closed:
        if path and process.is_ready and process.bus.connected:
            with contextlib.suppress(OSError):
                Path(path).touch()
        await asyncio.sleep(_HEALTH_EVERY_S if process.is_ready else 0.1)
    raise UserError(f"NATS closed the connection: {process.bus.client.last_error}")


class _Stderr:
    """A full disk must cost log lines, not the process."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = exception = msg


def _configure_logs(name: str, config: LogConfig) -> None:
    render: structlog.typing.Processor
    if config.format == "json":
        render = structlog.processors.JSONRenderer()
    else:
        render = structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "service", "event"])
    structlog.configure(
        processors=[
            lambda _logger, _method, event: {**event, "service": name},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(config.level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
