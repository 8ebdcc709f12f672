"""The members on this node: started as ordered, adopted after a restart, kept until they are settled."""

import contextlib
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import structlog

from hostler.agent import exits, output, tree
from hostler.agent.directory import Brief, MemberDir, Status
from hostler.agent.launcher import Launcher
from hostler.proto.job import Exit, Stop
from hostler.proto.messages import MemberReport, Order, Orders
from hostler.proto.text import count

log = structlog.get_logger()

# Each exit comes with up to 4 KiB of output. The rest follow in the next report.
_EXITS_PER_REPORT = 48


@dataclass
class _Member:
    directory: MemberDir
    brief: Brief | None = None
    shim: "subprocess.Popen[bytes] | None" = None
    status: Status | None = None
    stop: Stop | None = None
    exit: Exit | None = None
    last_lines: str = ""


def unsettled(root: Path) -> list[MemberDir]:
    directories = (MemberDir(path) for path in sorted(root.glob("[0-9]*")) if path.is_dir())
    return [directory for directory in directories if not directory.settled.exists()]


class Members:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._members: dict[str, _Member] = {}
        self._exiting: list[subprocess.Popen[bytes]] = []
        self._ledger = ("", 0)
        self.shim_pids: frozenset[int] = frozenset()
        root.mkdir(mode=0o700, exist_ok=True)
        for directory in unsettled(root):
            if directory.shim_alive or directory.has_started or directory.read(Exit) is not None:
                self._members[directory.key] = _Member(directory, directory.read(Brief))
                log.info("adopted", member=directory.key)
            else:
                shutil.rmtree(directory.path)  # its job never ran, so it can be ordered again
        self.refresh()

    @property
    def busy(self) -> bool:
        return any(member.exit is None for member in self._members.values())

    @property
    def problem(self) -> str | None:
        """Another ledger's jobs are not ours to end, and what they hold is in nobody's books."""
        ledger = self._ledger[0]
        foreign = sum(bool(ledger and m.brief and m.brief.ledger != ledger) for m in self._running())
        return f"it still runs {count(foreign, 'job')} of another cluster" if foreign else None

    def obey(self, orders: Orders, launcher: Launcher) -> None:
        if orders.ledger == self._ledger[0] and orders.seq < self._ledger[1]:
            return
        self._ledger = (orders.ledger, orders.seq)
        ordered = {order.key for order in orders.members}
        for key, member in list(self._members.items()):
            ours = member.brief is None or member.brief.ledger == orders.ledger
            if key in ordered or not ours:
                continue
            if member.exit:
                self._settle(member)
            elif member.brief:
                # Only a ledger that lost its newest records forgets a member that is running.
                self._stop(member, member.brief.launch.stop)
        for order in orders.members:
            if order.key not in self._members and (order.launched or order.launch or order.stop):
                self._members[order.key] = self._begin(order, orders.ledger, launcher)
            elif order.stop:
                self._stop(self._members[order.key], order.stop)

    def refresh(self) -> None:
        for member in self._running():
            directory = member.directory
            # In this order: a shim writes its status, then its exit, and then lets go of the lock.
            alive = directory.shim_alive
            exit = directory.read(Exit)
            member.status = directory.read(Status) or member.status
            if exit or (not alive and (exit := self._clear_up_after_shim(member))):
                member.exit, member.last_lines = exit, output.last_lines(directory.path)
                self._exiting += [member.shim] if member.shim else []
                log.info("ended", member=directory.key, reason=exit.reason)
        self._exiting = [shim for shim in self._exiting if shim.poll() is None]
        self.shim_pids = frozenset(m.status.shim_pid for m in self._running() if m.status)

    def reports(self) -> dict[str, MemberReport]:
        ledger = self._ledger[0]
        ours = [m for m in self._members.values() if not (ledger and m.brief) or m.brief.ledger == ledger]
        shown = [m for m in ours if m.status and not m.exit] + [m for m in ours if m.exit][:_EXITS_PER_REPORT]
        return {
            member.directory.key: MemberReport(
                started_at=member.status.started_at if member.status else None,
                cores=member.brief.cores if member.brief else (),
                progress=member.status.progress if member.status else None,
                exit=member.exit,
                last_lines=member.last_lines,
            )
            for member in shown
        }

    def _running(self) -> list[_Member]:
        return [member for member in self._members.values() if member.exit is None]

    def _begin(self, order: Order, ledger: str, launcher: Launcher) -> _Member:
        member = _Member(MemberDir(self._root / order.key))
        if member.directory.path.exists():
            # It was settled once, and the ledger has since lost that. It must not run again.
            member.brief = member.directory.read(Brief)
        elif order.launched:
            member.exit = exits.lost("its node has no record of it")
        elif order.stop:
            member.exit = exits.stopped_before_start()
        elif order.launch is None or order.env is None:
            member.exit = exits.not_started("its stored environment is gone")
        else:
            taken = {slot for other in self._running() if other.brief for slot in other.brief.slots}
            member.brief = launcher.brief(order.key, ledger, order.launch, taken)
            try:
                member.shim = launcher.start(member.directory, member.brief, order.env)
                log.info("started", member=order.key, job=order.launch.job, cores=member.brief.cores)
            except OSError as error:
                member.exit = exits.not_started(f"the node could not prepare it: {error}")
        return member

    def _stop(self, member: _Member, stop: Stop) -> None:
        if member.exit or member.stop == stop:
            return
        try:
            member.directory.write(stop)
            member.stop = stop
            member.directory.ring()
        except OSError:
            # With the disk full, the shim can still be signalled.
            if member.status and member.directory.shim_alive:
                with contextlib.suppress(OSError):
                    os.kill(member.status.shim_pid, signal.SIGTERM)

    def _clear_up_after_shim(self, member: _Member) -> Exit | None:
        """None until the job's processes are gone too."""
        directory = member.directory
        cgroup = member.brief.cgroup if member.brief else None
        if left := tree.strays(directory.key, cgroup):
            tree.send(left, signal.SIGKILL)
            return None
        if cgroup and not cgroup.remove():
            return None
        said = ""
        with contextlib.suppress(OSError, IndexError):
            said = directory.shim_log.read_text(errors="replace").splitlines()[-1][:300]
        exit = exits.lost(
            f"its shim failed: {said}" if said else "its node restarted, or its shim was killed"
        )
        with contextlib.suppress(OSError):
            directory.write(exit)
        return exit

    def _settle(self, member: _Member) -> None:
        del self._members[member.directory.key]
        with contextlib.suppress(OSError):
            member.directory.settled.touch()
        if member.brief and not any(
            m.brief and m.brief.checkpoint_dir == member.brief.checkpoint_dir for m in self._running()
        ):
            with contextlib.suppress(OSError):
                Path(member.brief.checkpoint_dir).rmdir()  # only if the job left it empty
