"""A file or a pipe as text, within the bounds on its size."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from hostler.proto.problems import UserError

MOST_BYTES = 256 << 20
MOST_ROWS = 2_000_000
MOST_COLUMNS = 1000
MOST_CELLS = 50_000_000
MOST_LINE_CHARS = 128 << 10

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"PAR1": "a Parquet file; write it out as CSV",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def load_text(path: Path) -> str:
    """Unpacked and decoded, with every line ending in a line feed alone."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= MOST_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is a gzip file that is cut short or damaged; copy it again") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a directory; name a file in it") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise UserError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB unpacked; take a shorter period")
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise UserError(f"{path} is {what}")
    if data[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{path} is a tar archive; unpack it, and name a file in it")
    text = _decode(data)
    if len(_CONTROLS.findall(text, 0, 4096)) > max(4, min(len(text), 4096) // 20):
        raise UserError(f"{path} is not text; give CSV, JSON Lines, or the output of sacct --parsable2")
    # Files that were joined have a byte-order mark at the head of each.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", "")
    if not text or text.isspace():
        raise UserError(f"{path} is empty")
    return text


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    for encoding, high_bytes in (("utf-16-le", data[1:32:2]), ("utf-16-be", data[:32:2])):
        if high_bytes == bytes(16):
            return data.decode(encoding, "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            return data.decode("latin-1")


def check_size(name: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(f"{name} is over the limit of {MOST_COLUMNS:,} columns; keep only those needed")
    if rows > MOST_ROWS:
        raise UserError(f"{name} is over the limit of {MOST_ROWS:,} rows; take a shorter period")
    if rows * columns > MOST_CELLS:
        raise UserError(f"{name} is over the limit of {MOST_CELLS:,} cells; keep only the columns needed")
