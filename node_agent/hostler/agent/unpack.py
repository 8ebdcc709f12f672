"""Unpacks a snapshot with the job's own rights, once for all that share its directory."""

import fcntl
import gzip
import os
import shutil
import tarfile
import time
import zlib
from pathlib import Path

from hostler.proto import limits
from hostler.proto.job import SNAPSHOT_MARK
from hostler.proto.text import quoted
from hostler.proto.units import format_size

# Files that are written within one tick of the kernel have the same time.
_TICK_S = 0.02


def unpack(packed: int, directory: Path) -> None:
    """Raises OSError."""
    with open(directory / SNAPSHOT_MARK, "ab") as mark, open(packed, "rb") as source:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if os.fstat(mark.fileno()).st_size:
            return
        total, links = 0, dict[Path, str]()
        try:
            with gzip.open(source) as plain, tarfile.open(fileobj=plain, mode="r|") as archive:
                for number, entry in enumerate(archive):
                    path, total = _within(directory, entry.name), total + entry.size
                    if total > limits.SNAPSHOT_UNPACKED_BYTES or number >= limits.SNAPSHOT_FILES:
                        most = format_size(limits.SNAPSHOT_UNPACKED_BYTES >> 20)
                        raise ValueError(f"it is over the limit of {most} or {limits.SNAPSHOT_FILES:,} files")
                    (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                    if entry.issym():
                        links[path] = entry.linkname
                    elif entry.isfile() and (content := archive.extractfile(entry)):
                        with path.open("wb") as file:
                            shutil.copyfileobj(content, file)
                        path.chmod(entry.mode & 0o755 | 0o600)
                    elif not entry.isdir():
                        raise ValueError(f"{quoted(entry.name)} is no file, directory or symbolic link")
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
            raise OSError(0, str(error)) from None
        for path, target in links.items():  # last, so that nothing is written through one
            path.unlink(missing_ok=True)
            path.symlink_to(target)
        mark.write(b"unpacked\n")
    time.sleep(_TICK_S)


def _within(directory: Path, name: str) -> Path:
    if name.startswith("/") or ".." in name.split("/") or Path(name) == Path(SNAPSHOT_MARK):
        raise ValueError(f"{quoted(name)} may not be in a snapshot")
    return directory / name
