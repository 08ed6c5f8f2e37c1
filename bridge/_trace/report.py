"""What `trace` heard, as a table, as HTML and as a Mermaid chart."""

import html
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_COLUMNS = ("pass", "source", "target", "shape", "count", "bytes", "memory", "line")


class Place(NamedTuple):
    library: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass(frozen=True)
class Crossing:
    """One array's move. The two counts are of a gradient's elements, on a cast to float16."""

    direction: str  # "forward", "backward" or "replay"
    source: Place
    target: Place
    shape: tuple[int, ...]
    nbytes: int  # as it arrived
    reason: str | None  # why it was copied; None if it was shared
    line: str  # "file:number"
    overflowed: int
    flushed: int

    @property
    def copied(self) -> bool:
        return self.reason is not None


class Rounding(NamedTuple):
    """Elements of a float16 gradient that were lost inside one op's derivative."""

    op: str
    overflowed: int
    flushed: int


@dataclass(repr=False)
class Report:
    crossings: list[Crossing] = field(default_factory=list)
    roundings: list[Rounding] = field(default_factory=list)
    stored: dict[str, int] = field(default_factory=dict)  # bytes, by the op that kept them
    replayed: dict[str, int] = field(default_factory=dict)  # bytes, by the op that was redone
    compressed: dict[str, int] = field(default_factory=dict)  # the bytes that they had before
    offloaded: dict[str, int] = field(default_factory=dict)  # the stored bytes that left the GPU

    @property
    def bytes_copied(self) -> int:
        return sum(crossing.nbytes for crossing in self.crossings if crossing.copied)

    @property
    def bytes_stored(self) -> int:
        return sum(self.stored.values())

    @property
    def bytes_compressed(self) -> int:
        return sum(self.compressed.values())

    @property
    def bytes_offloaded(self) -> int:
        return sum(self.offloaded.values())

    @property
    def bytes_replayed(self) -> int:
        return sum(self.replayed.values())

    @property
    def overflowed(self) -> int:
        return sum(x.overflowed for x in self.crossings) + sum(x.overflowed for x in self.roundings)

    @property
    def flushed(self) -> int:
        return sum(x.flushed for x in self.crossings) + sum(x.flushed for x in self.roundings)

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*table, "", *self._summary()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._rows())
        summary = "<br>".join(map(html.escape, self._summary()))
        return f"<table>{row('th', _COLUMNS)}{body}</table><p>{summary}</p>"

    def to_mermaid(self) -> str:
        """The pipeline as a flowchart: a box per backend, and dotted arrows for backward."""
        boxes: dict[str, str] = {}
        arrows = []
        for direction, source, target, _, count, size, memory, line in self._rows():
            ends = [boxes.setdefault(place, f"n{len(boxes)}") for place in (source, target)]
            times = "" if count == "1" else f" in {count} crossings"
            label = "<br>".join(map(_mermaid_text, (f"{direction} {line}", size + times, memory)))
            arrow = "-->" if direction == "forward" else "-.->"
            arrows.append(f'    {ends[0]} {arrow}|"{label}"| {ends[1]}')
        declared = [f'    {name}["{_mermaid_text(place)}"]' for place, name in boxes.items()]
        return "\n".join(["flowchart LR", *declared, *arrows])

    def _rows(self) -> list[tuple[str, ...]]:
        """A row per kind of crossing, so that a loop of any length reads as one step."""
        groups: dict[tuple[object, ...], list[Crossing]] = {}
        for each in self.crossings:
            key = each.direction, each.source, each.target, each.shape, each.reason, each.line
            groups.setdefault(key, []).append(each)
        return [
            (
                first.direction,
                str(first.source),
                str(first.target),
                str(first.shape),
                str(1 + len(rest)),
                _size(first.nbytes * (1 + len(rest))),
                f"copied: {first.reason}" if first.copied else "shared",
                os.path.basename(first.line),
            )
            for first, *rest in groups.values()
        ]

    def _summary(self) -> list[str]:
        def by_op(title: str, sizes: dict[str, int]) -> str:
            parts = ", ".join(f"{op} {_size(nbytes)}" for op, nbytes in sizes.items())
            return f"{title} {_size(sum(sizes.values()))}" + (f" ({parts})" if parts else "")

        lines = [
            f"copied {_size(self.bytes_copied)}",
            by_op("stored", self.stored),
            *([by_op("compressed from", self.compressed)] if self.compressed else []),
            *([by_op("offloaded", self.offloaded)] if self.offloaded else []),
            by_op("replayed", self.replayed),
        ]
        if self.overflowed or self.flushed:
            places = [os.path.basename(x.line) for x in self.crossings if x.overflowed or x.flushed]
            places += [rounding.op for rounding in self.roundings]
            lines.append(
                f"float16 gradients: {self.overflowed} overflowed and {self.flushed} flushed to "
                f"zero, at {', '.join(dict.fromkeys(places))}"
            )
        return lines


def _size(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"


def _mermaid_text(text: str) -> str:
    """Every character that could mean anything to Mermaid, Markdown or HTML, as an entity."""
    return re.sub(r"[^A-Za-z0-9 .,]", lambda match: f"#{ord(match[0])};", text)
