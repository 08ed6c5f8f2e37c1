"""The report of `gb.trace`, which prints as a table, as HTML and as a Mermaid chart."""

import html
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gradbridge.adapters._saving.sizes import format_size

_COLUMNS = ("pass", "source", "target", "shape", "count", "bytes", "memory", "line")


class Location(NamedTuple):
    library: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass(frozen=True)
class Crossing:
    """One array's move.

    Attributes:
        direction: "forward", "backward" or "replay".
        source: Where the array was, as its `library`, `device` and `dtype`.
        target: Where it went, likewise.
        shape: Its shape.
        nbytes: Its size on arrival.
        copied: Whether it was copied, and not shared.
        reason: Why it was copied, or None.
        line: The user's line, as "file:number". Over a bridge, that is the line of the forward
            crossing in every direction.
        overflowed: How many elements overflowed in a cast to float16 or float8.
        flushed: How many became zero in that cast.
    """

    direction: str
    source: Location
    target: Location
    shape: tuple[int, ...]
    nbytes: int
    reason: str | None
    line: str
    overflowed: int
    flushed: int

    @property
    def copied(self) -> bool:
        return self.reason is not None


class Rounding(NamedTuple):
    """Elements that were lost to float16 or float8 in one op, or in its derivative."""

    op: str
    overflowed: int
    flushed: int


class Fault(NamedTuple):
    """One place where numbers went bad.

    Attributes:
        kind: "overflow", "flush" or "nan".
        direction: "forward" or "backward".
        op: The op's name, or "cast" at a crossing.
        layer: The layer's name, in a module that was watched. Otherwise it is empty.
        line: The user's line of the forward call, as "file:number".
        elements: How many elements went bad.
    """

    kind: str
    direction: str
    op: str
    layer: str
    line: str
    elements: int

    def __str__(self) -> str:
        where = f"{self.op} of {self.layer}" if self.layer else self.op
        line = f", at {os.path.basename(self.line)}" if self.line else ""
        return f"{self.kind}: {self.elements} in {self.direction}, in {where}{line}"


Place = Location  # as released pickles name it


@dataclass(repr=False)
class Report:
    """What happened in a `gb.trace` block.

    It prints as a table and renders in a notebook. Both merge repeated crossings into one row.

    Attributes:
        crossings: A `Crossing` for each array that was moved, in order. A cast inside `jax.jit` or
            `jax.grad` is JAX's own op, and is not among them.
        bytes_copied: The size, on arrival, of the arrays that were copied.
        stored: The bytes kept for backward, by op. Weights are not counted. What torch keeps is
            seen only under "balanced", `compress=` or `offload=`.
        compressed: The bytes that compressed arrays had before, by op.
        offloaded: The stored bytes that left the GPU, by op.
        replayed: The bytes recomputed in backward, by op.
        bytes_stored: The total of `stored`. `bytes_compressed`, `bytes_offloaded` and
            `bytes_replayed` are the other totals.
        faults: A `Fault` for each place where numbers went bad, in order.
        overflowed: How many elements overflowed in float16 or float8: at a crossing, in an op of
            the tape, or in a watched layer.
        flushed: How many became zero there.
        roundings: The elements lost in ops, as tuples `(op, overflowed, flushed)`.
    """

    crossings: list[Crossing] = field(default_factory=list)
    roundings: list[Rounding] = field(default_factory=list)
    stored: dict[str, int] = field(default_factory=dict)
    replayed: dict[str, int] = field(default_factory=dict)
    compressed: dict[str, int] = field(default_factory=dict)
    offloaded: dict[str, int] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Report()) | state)  # an older one has fewer fields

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
            lines.append(f"{self.overflowed} overflowed and {self.flushed} flushed to zero")
        firsts = {(each.kind, each.direction): each for each in reversed(self.faults)}
        lines += [f"first {each}" for each in sorted(firsts.values(), key=self.faults.index)]
        return lines


def _size(nbytes: int) -> str:
    return format_size(nbytes, decimals=1)


def _mermaid_text(text: str) -> str:
    """Every character that could mean anything to Mermaid, Markdown or HTML, as an entity."""
    return re.sub(r"[^A-Za-z0-9 .,]", lambda match: f"#{ord(match[0])};", text)
