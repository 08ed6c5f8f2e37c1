"""Rewrite the end of docs/ops.md from the registries. Run it after adding an op."""

import collections
import itertools
import pathlib
import textwrap

from gradbridge import xp
from gradbridge.autodiff._engine.declare import OPS
from gradbridge.autodiff._numpy.table import FUNCTIONS, WITHOUT_GRADIENT
from gradbridge.autodiff._numpy.ufuncs import UFUNCS, method_of
from gradbridge.autodiff._scipy import functions_with_rules

PAGE = pathlib.Path(__file__).with_name("ops.md")
MARK = "<!-- Everything below is written by docs/make_ops_page.py. -->"


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def paragraph(label, names):
    return textwrap.fill(f"**{label}:** {listed(names)}", 100, break_on_hyphens=False)


def keeps(op):
    """What one call holds for backward if all of its operands are tracked."""
    if not op.differentiable:
        return "no gradient"
    names = [name for name, _ in op.plans[2 ** len(op.operands) - 1].arrays]
    kinds = ["operands"] * bool(set(names) - {"out"}) + ["result"] * ("out" in names)
    return " and ".join(kinds) or "nothing"


def table_of_ops():
    rows = collections.defaultdict(list)
    for name, op in OPS.items():
        precision = {"low": "half", "full": "float32", None: "unchanged"}[op.autocast]
        rows[keeps(op), "yes" if op.memory_bound else "no", precision].append(name)
    lines = [f"| {' | '.join(row)} | {listed(names)} |" for row, names in sorted(rows.items())]
    return "\n".join(["| keeps | memory-bound | under autocast | ops |", "|---" * 4 + "|", *lines])


def under(prefix):
    return [name.removeprefix(prefix) for name in FUNCTIONS if name.startswith(prefix)]


def updated():
    methods = [
        f"{name}.{method}"
        for name in UFUNCS
        for method in ("reduce", "accumulate", "reduceat")
        if method_of(name, method)
    ]
    sections = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "## Names in `gb.xp`",
        paragraph("gb.xp", set(xp.__all__) - {"fft", "linalg", "special"}),
        paragraph("gb.xp.linalg", xp.linalg.__all__),
        paragraph("gb.xp.fft", xp.fft.__all__),
        paragraph("gb.xp.special", xp.special.__all__),
        "## NumPy's and SciPy's functions",
        paragraph("Ufuncs of NumPy and scipy.special", UFUNCS),
        paragraph("Ufunc methods, besides `outer` of any", methods),
        paragraph("np", [name for name in FUNCTIONS if not name.startswith(("linalg.", "fft."))]),
        paragraph("np.linalg", under("linalg.")),
        paragraph("np.fft", under("fft.")),
        paragraph("Run by NumPy, since their results have no gradient", WITHOUT_GRADIENT),
        "## SciPy inside `gb.differentiable`",
        "[SciPy](scipy.md) has the options and the limits of these.",
        *(
            paragraph(f"scipy.{module}", [name for _, name in paths])
            for module, paths in itertools.groupby(functions_with_rules(), lambda path: path[0])
        ),
        "## Declared ops",
        "Each function above comes down to these. An op keeps an operand only if the gradient of\n"
        "a tracked operand reads it. [Balanced checkpointing](checkpointing.md) may replay a\n"
        "memory-bound result in place of keeping it.",
        table_of_ops(),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated())
