"""Starts the shim of one member."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hostler.agent import environment
from hostler.agent.cgroups import Cgroup
from hostler.agent.cpus.cores import Core
from hostler.agent.cpus.layout import Place
from hostler.agent.directory import Brief, MemberDir
from hostler.agent.suspend.mover import RESTORE_MARGIN_MIB
from hostler.proto.config import BrokerConfig
from hostler.proto.cpus import Grant
from hostler.proto.files import try_lock
from hostler.proto.job import Launch
from hostler.proto.node import NodeInfo


@dataclass(frozen=True)
class Launcher:
    node: NodeInfo
    slots: Sequence[Core]
    cgroup: Cgroup | None
    checkpoint_root: Path
    checkpoints_shared: bool
    emulator_dir: Path
    log_limit_mib: int
    driver_timeout_s: float
    broker: BrokerConfig
    on_news: Callable[[], None]

    def brief(self, key: str, ledger: str, launch: Launch, place: Place) -> Brief:
        cards = [gpu for gpu in self.node.gpus if gpu.uuid in launch.gpus]
        emulated = any(gpu.emulated for gpu in cards)
        checkpoint_dir = str(self.checkpoint_root / ledger / str(launch.home or launch.job))
        return Brief(
            ledger=ledger,
            launch=launch,
            workdir=launch.workdir or checkpoint_dir,
            checkpoint_dir=checkpoint_dir,
            slots=place.slots,
            cores=place.cores,
            cgroup=self.cgroup and self.cgroup.child(f"hostler-{key}"),
            log_limit_mib=self.log_limit_mib,
            emulator_dir=str(self.emulator_dir) if emulated else None,
            driver_timeout_s=self.driver_timeout_s,
            card_mib=cards[0].memory_mib if cards and launch.gpu_memory_mib else 0,
            margin_mib=min(RESTORE_MARGIN_MIB, self.broker.reserve // 2),
            turn_s=float(self.broker.turn),
            pipeline_dir=str(self.checkpoint_root / ledger / str(launch.pipeline))
            if launch.pipeline
            else None,
        )

    def near(self, launch: Launch) -> frozenset[int]:
        return frozenset(g.numa for g in self.node.gpus if g.uuid in launch.gpus and g.numa is not None)

    def start(
        self, directory: MemberDir, brief: Brief, grant: Grant | None, asked_env: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        for path in brief.directories:
            Path(path).mkdir(parents=True, exist_ok=True)
        directory.path.mkdir(mode=0o700)
        directory.write(brief)
        os.mkfifo(directory.wake, 0o600)
        env = environment.for_job(directory, brief, grant, asked_env, self.node.name)
        shim_env = environment.inherited() | {n: v for n, v in os.environ.items() if n.startswith("PYTHON")}
        # Locked before the shim exists, so there is no moment at which a live shim looks dead.
        lock = try_lock(directory.lock)
        assert lock is not None
        try:
            with open(os.memfd_create("env"), "w+") as given, directory.shim_log.open("wb") as shim_log:
                json.dump(env, given)
                given.seek(0)
                # Not asyncio's subprocesses: those are killed when the loop closes.
                shim = subprocess.Popen(
                    [sys.executable, "-P", "-m", "hostler.agent.shim", str(directory.path)],
                    env=shim_env,
                    cwd="/",
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=shim_log,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)
        self._listen_to(shim)
        return shim

    def _listen_to(self, shim: "subprocess.Popen[bytes]") -> None:
        """The shim's standard output becomes readable when it has an answer, and as it ends."""
        assert shim.stdout is not None
        pipe, loop = shim.stdout, asyncio.get_running_loop()

        def readable() -> None:
            if not os.read(pipe.fileno(), 4096):
                loop.remove_reader(pipe.fileno())
                pipe.close()
            self.on_news()

        loop.add_reader(pipe.fileno(), readable)
