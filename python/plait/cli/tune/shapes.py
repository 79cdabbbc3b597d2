"""Reads a shapes file, as people type it and as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from plait._tune import DYNAMIC_AXES, PRODUCT_AXES, STATIC_AXES

MOST_BYTES = 4 << 20
MOST_SHAPES = 10_000
TRANSPOSES = {"Transpose A": 0, "Transpose B": 1}

_HEADER_LINES = 100
_SPELLINGS = {
    "Transpose A": "(is)?(t|tr|trans|transp|transposed?)a|a(is)?(t|tr|trans|transp|transposed?)",
    "Transpose B": "(is)?(t|tr|trans|transp|transposed?)b|b(is)?(t|tr|trans|transp|transposed?)",
    "Tokens": "tokens|t",
    "Streams": "streams|n",
}
# With the words of the spreadsheets that write semicolons.
_TRUE = ("1", "true", "yes", "y", "t", "wahr", "vrai", "verdadero", "vero", "waar")
_FALSE = ("0", "false", "no", "n", "f", "falsch", "faux", "falso", "onwaar")
_SUMMARY = re.compile(
    r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|average|avg|合计|总计)\W*",
    re.IGNORECASE,
)
# A spreadsheet's errors start with a hash too, as in "#REF!" and "#N/A".
_COMMENT = re.compile(r"#(?!N/A|NV|[A-Z/0]+[!?]|#+$)|//|```")


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    transposes: tuple[int, ...]  # of a product's a and b


class Shapes(NamedTuple):
    axes: tuple[str, ...]
    lines: dict[Shape, int]  # where each first stands
    warnings: list[str]  # of what was left out


def columns_of(axes: Sequence[str]) -> list[str]:
    return [*axes, *(TRANSPOSES if axes == PRODUCT_AXES else ())]


def _positions(name: str, cells: Sequence[str]) -> list[int]:
    """A remark in brackets, as in "M (rows)", is passed over if no column has the name alone."""

    def find(ignored: str) -> list[int]:
        plain = (re.sub(ignored, "", cell).lower() for cell in cells)
        spelling = _SPELLINGS.get(name, name.lower())
        return [position for position, cell in enumerate(plain) if re.fullmatch(spelling, cell)]

    return find(r"[\W_]") or find(r"\([^()]*\)|\[[^][]*]|[\W_]")


def _find_header(
    lines: Sequence[str], choices: Sequence[tuple[str, ...]]
) -> tuple[int, str, tuple[str, ...]]:
    """Its index, its separator, and the axes that it names."""
    # csv.Sniffer fails on titles and short rows, and on a column whose name has a comma in it.
    first_lines = enumerate(lines[:_HEADER_LINES])
    for (index, line), delimiter, axes in product(first_lines, ",;\t|", choices):
        if all(_positions(name, line.split(delimiter)) for name in axes):
            return index, delimiter, axes
    expected = " or ".join(",".join(axes) for axes in choices)
    raise ValueError(f"has no header line that names the columns {expected}")


def _size(cell: str, delimiter: str) -> int:
    text = re.sub(r"(?<=\d)[\s'\u2019_](?=\d{3}\b)", "", cell.removeprefix("+"))
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*(?:(?!\1)[.,](0+))?", text):
        # A file that has commas between its cells has points in its fractions.
        if not (grouped[2] or grouped[3] or grouped[1] == delimiter):
            raise ValueError(f"could be a fraction or a thousand; write it without '{grouped[1]}'")
        text = text.replace(grouped[1], "")
    if power := re.fullmatch(r"(\d)[.,]?((?<=[.,])\d*|)[eE][+]?0*(\d)", text):
        first, fraction, places = power[1], power[2], int(power[3])
        if len(fraction) < places:
            raise ValueError("may have been rounded; write it out in full")
        text = f"{first}{fraction[:places]}.{fraction[places:]}"
    whole = re.fullmatch(r"0*([0-9]{1,10})(?:[.,]0*)?", text)
    if not whole or not 1 <= int(whole[1]) < 2**31:
        raise ValueError(f"is not a whole number from 1 to {2**31 - 1}")
    return int(whole[1])


def _flag(cell: str, default: int) -> int:
    word = re.sub(r"[.,]0+$", "", cell.lower())
    if word and word not in _TRUE + _FALSE:
        raise ValueError("is not 0, 1, TRUE or FALSE")
    return int(word in _TRUE) if word else default


def _shape(line: int, cells: Sequence[str], places: dict[str, int | None], delimiter: str) -> Shape:
    sizes, transposes = [], []
    for name, place in places.items():
        cell = cells[place] if place is not None and place < len(cells) else ""
        try:
            if name in TRANSPOSES:
                transposes.append(_flag(cell, TRANSPOSES[name]))
            else:
                sizes.append(_size(cell, delimiter))
        except ValueError as error:
            shown = f"{cell[:40]!r}" if cell else "an empty cell"
            where = f"line {line}, column {(place or 0) + 1} ({name})"
            raise ValueError(f"{where}: {shown} {error}") from None
    return Shape(tuple(sizes), tuple(transposes))


def _is_remark(cells: Sequence[str], used: Collection[int]) -> bool:
    """A comment or a row of totals, which may have numbers where a shape has."""
    is_numbered = 0 not in used and re.fullmatch(r"#\d+", cells[0])
    is_comment = _COMMENT.match(cells[0]) and not is_numbered
    return bool(is_comment or any(map(_SUMMARY.fullmatch, cells)))


def _listed(items: Collection[object]) -> str:
    return ", ".join(map(str, list(items)[:10])) + (" and more" if len(items) > 10 else "")


def _parse(lines: Sequence[str], choices: Sequence[tuple[str, ...]]) -> Shapes:
    start, delimiter, axes = _find_header(lines, choices)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], start + 1  # a quoted cell may span lines, so each row notes its first
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not valid CSV: {error}") from None
    header = rows[0][1]
    places: dict[str, int | None] = {}
    for name in columns_of(axes):
        if len(found := _positions(name, header)) > 1:
            raise ValueError(f"line {start + 1}: two columns are called {name}")
        places[name] = next(iter(found), None)
    used = {place for place in places.values() if place is not None}
    shapes: dict[Shape, int] = {}
    skipped, filled = [], set()
    for line, cells in rows:
        own = {place for place, cell in enumerate(cells) if cell}
        if not own & used or cells == header:
            continue
        if _is_remark(cells, used):
            skipped.append(line)
            continue
        if max(own) >= len(header):
            raise ValueError(
                f"line {line} has {len(cells)} cells, but the header has {len(header)}"
            )
        shapes.setdefault(_shape(line, cells, places, delimiter), line)
        filled |= own
        if len(shapes) > MOST_SHAPES:
            raise ValueError(f"has more than the limit of {MOST_SHAPES} shapes")
    warnings = []
    if unused := [f"{place + 1} ({header[place][:40]!r})" for place in sorted(filled - used)]:
        warnings.append(
            f"these columns are ignored: {_listed(unused)}; "
            f"only {', '.join(places)} are read, and --dtype sets the type"
        )
    if skipped:
        warnings.append(f"these lines are skipped as comments or totals: {_listed(skipped)}")
    if not shapes:
        raise ValueError("; ".join(["has a header, but no shapes", *warnings]))
    return Shapes(axes, shapes, warnings)


def read(path: Path, axes: tuple[str, ...] | None = None) -> Shapes:
    """Without `axes`, the header says which operators the file is for."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"is larger than the limit of {MOST_BYTES >> 20} MiB")
        text = charset_normalizer.from_bytes(data).best()
        if text is None:
            raise ValueError("is not text; save a spreadsheet as CSV")
        lines = io.StringIO(unicodedata.normalize("NFKC", str(text)), newline="").readlines()
        return _parse(lines, [axes] if axes else [PRODUCT_AXES, STATIC_AXES, DYNAMIC_AXES])
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None
