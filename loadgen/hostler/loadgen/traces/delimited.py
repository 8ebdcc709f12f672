"""Finds the table in a text: its header, its separator, and the lines that are not rows of it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from hostler.loadgen.traces.columns import MIB_PER, SECONDS_PER, Vocabulary, key_of
from hostler.loadgen.traces.source import MOST_LINE_CHARS, MOST_ROWS, check_size
from hostler.loadgen.traces.table import Row, Table
from hostler.loadgen.traces.unquoted import rejoin
from hostler.proto.problems import UserError
from hostler.proto.text import count, quoted

HEAD_LINES = 200

_RULE = re.compile(r"[-=+|:,;\s]*$|```|~~~|\(\d+ rows?\)$")
_TOTAL = re.compile(r"(grand |sub)?totals?\b[^\w]*(\d+ \w+\W*)?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_WORD = re.compile(r"\S+(?: \d\d?:\d\d\S*(?: [AP]M\b)?(?: UTC\b| [-+]\d{4}\b)?(?= |$))?")
_GAP = re.compile(r"\s{2,}|\t")


def lines_of(name: str, text: str) -> list[str]:
    check_size(name, text.count("\n") // 2, 1)
    lines = text.split("\n")
    if max(map(len, lines)) > MOST_LINE_CHARS:
        number = next(n for n, line in enumerate(lines, 1) if len(line) > MOST_LINE_CHARS)
        raise UserError(f"{name}, line {number}: it is over the limit of {MOST_LINE_CHARS:,} characters")
    return lines


def read_delimited(name: str, lines: Sequence[str], vocabulary: Vocabulary) -> Table | None:
    """None if no line near the top names a known column."""
    found = _find_header(lines, vocabulary)
    if found is None:
        return None
    at, separator = found
    header = _split(lines[at], separator)
    keys = [key_of(cell) for cell in header]
    known = [place for place, cell in enumerate(header) if vocabulary.meaning(cell)]
    rows = _rows_above(lines[:at], separator, known, len(header))
    titles = {line.strip() for line in lines[:at]} - {lines[row.line - 1].strip() for row in rows}
    ragged: list[int] = []
    for number, cells in _rows(name, lines, at, separator, len(header)):
        line = lines[number - 1].strip()
        if not any(cells) or line in titles or _RULE.match(line):
            continue
        if line.startswith("# ") or (line.startswith(("#", "//")) and len(cells) != len(header)):
            continue
        if cells[0].lower() == header[0].lower() and [key_of(cell) for cell in cells] == keys:
            continue
        if len(cells) != len(header):
            ragged.append(len(rows))
        rows.append(Row(number, cells))
        if len(rows) > MOST_ROWS + 1:
            break
    if rows and _TOTAL.fullmatch(next(filter(None, rows[-1].cells))):
        rows.pop()
    check_size(name, len(rows), len(header))
    model = next((row.cells for row in rows if len(row.cells) == len(header)), None)
    for place in ragged:
        if place == len(rows):
            break
        number, old = rows[place]
        cells = rejoin(keys, old, separator, model)
        if len(cells) <= known[-1] or any(cells[len(header) :]):
            raise UserError(_ragged(name, number, lines[number - 1], len(old), len(header), separator))
        rows[place] = Row(number, (cells + [""] * len(header))[: len(header)])
    if rows and _are_units(rows[0].cells):
        header = [_with_unit(*pair, vocabulary) for pair in zip(header, rows.pop(0).cells, strict=True)]
    return Table(name, "CSV", header, rows, vocabulary, separator)


def _rows_above(lines: Sequence[str], separator: str, known: Sequence[int], width: int) -> list[Row]:
    """`sort` moves the header in among the rows."""
    split = (Row(n, _split(line, separator)) for n, line in enumerate(lines, 1) if not line.startswith("#"))
    whole = (row for row in split if len(row.cells) == width)
    return [row for row in whole if sum(row.cells[place][:1].isdigit() for place in known) > 1]


def _ragged(name: str, number: int, line: str, cells: int, columns: int, separator: str) -> str:
    fix = "complete the line, or remove it"
    if cells > columns:
        fix = f"put quotes around a value that holds {separator!r}"
    if separator.strip(" ") == "":
        fix = "spaces do not show where its values end, so separate them with commas or tabs"
    return f"{name}, line {number}: {quoted(line)} has {count(cells, 'field')} under {columns} columns; {fix}"


def _find_header(lines: Sequence[str], vocabulary: Vocabulary) -> tuple[int, str] | None:
    """The line and separator that give the most known columns. A title gives few, except between spaces."""
    best, found = (False, 0, False), None
    for at, line in islice(((at, line) for at, line in enumerate(lines) if line.strip()), HEAD_LINES):
        # sacct's --delimiter can be anything.
        other = re.match(r"[A-Za-z]+([^\w\s\"]{1,8})[A-Za-z]", line)
        for separator in (",", ";", "\t", "|", *(other.groups() if other else ()), "  ", " "):
            cells = _split(line, separator)
            roles = {meaning.role for cell in cells[:2000] if (meaning := vocabulary.meaning(cell))}
            score = (len(roles) > 1 and separator != " ", len(roles), not line.startswith("#"))
            if separator == " " and found == (at, "  ") and len(roles) > best[1]:
                score = (best[0], *score[1:])
            if roles and score > best:
                best, found = score, (at, separator)
    return found


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        cells = _WORD.findall(line.lstrip("# "))
    elif separator == "  ":
        cells = _GAP.split(line.strip().lstrip("# "))
    elif len(separator) == 1 and '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _rows(
    name: str, lines: Sequence[str], at: int, separator: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    below = enumerate(islice(lines, at + 1, None), at + 2)
    if separator in (" ", "  "):
        rule = lines[at + 1] if at + 1 < len(lines) and not lines[at + 1].strip("- ") else ""
        spans = [match.span() for match in re.finditer("-+", rule)]
        for number, line in below:
            if len(spans) == width and not any(line[end : end + 1].strip() for _, end in spans):
                yield number, [line[start:end].strip() for start, end in spans]
            else:
                cells = _split(line, "  ")
                yield number, cells if len(cells) == width else _split(line, " ")
    elif separator not in (",", ";", "\t"):
        # sacct quotes nothing, so a quote may be just part of a job's name.
        for number, line in below:
            cells = _split(line, separator)
            if len(cells) != width and '"' in line:
                cells = [cell.strip() for cell in line.split(separator)]
            yield number, cells
    else:
        ended = (f"{line}\n" for _, line in below)
        reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
        number = at + 2
        try:
            for cells in reader:
                yield number, [cell.strip() for cell in cells]
                number = at + 2 + reader.line_num
        except csv.Error:
            fix = 'close it just before the separator, and write a quote inside it as ""'
            raise UserError(f"{name}, line {number}: a quoted value does not end; {fix}") from None


def _are_units(cells: Sequence[str]) -> bool:
    keys = [key_of(cell) for cell in cells]
    if any(character.isdigit() for key in keys for character in key):
        return False
    bracketed = all(cell[0] + cell[-1] in ("()", "[]") for cell in cells if cell)
    return bracketed or any(key in SECONDS_PER or key in MIB_PER for key in keys)


def _with_unit(name: str, unit: str, vocabulary: Vocabulary) -> str:
    both = f"{name} ({unit.strip('()[]')})"
    return both if key_of(unit) and vocabulary.meaning(both) else name
