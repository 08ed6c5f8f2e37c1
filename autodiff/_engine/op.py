"""What an op is: a forward, and rules whose parameters say what backward reads."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Array, Function
from gradbridge.autodiff._engine.decisions import JUMPING_OPS

OUT = -1  # the result's position after the operands

# Which elements of the operands go into an element of the result. An op declares one of the first
# four, if it applies. The others are inferred from its rules.
Sparsity = Literal[
    "selection",  # the rules only pick among the gradient's elements, and may leave some out
    "bilinear",  # sums of products of two operands
    "lanes",  # the elements along `axis`
    "matrices",  # the elements of the same matrix in a stack
    "elementwise",  # inferred for slopes
    "linear",  # inferred for rules that read no array
    "reported",  # a rule reads `used`, the result's mask or None; for a mask it gives a MaskedGrad
    "dense",  # all of them
]


@dataclass(frozen=True, slots=True)
class Rule:
    """One operand's gradient or, if it does not take `grad`, the slope to multiply that by."""

    call: Any  # takes a dict that has all of `reads`; None for a slope of 1
    reads: tuple[str, ...]  # the names of its parameters
    is_slope: bool
    function: Any = None  # the rule as it was declared, which takes `reads` by position

    @classmethod
    def of(cls, rule: "Rule | Function | float") -> "Rule":
        """The Rule for a function, or for a number, which is a constant slope."""
        if isinstance(rule, Rule):
            return rule
        if not callable(rule):
            return cls(None if rule == 1 else lambda given: rule or None, (), True)
        reads = tuple(inspect.signature(rule).parameters)
        if len(reads) == 1:
            (name,) = reads
            return cls(lambda given: rule(given[name]), reads, name != "grad", rule)
        return cls(
            lambda given: rule(*map(given.__getitem__, reads)), reads, "grad" not in reads, rule
        )


@dataclass(frozen=True, slots=True)
class Plan:
    """What a call keeps and runs, given which of its operands are tracked."""

    op: "Op"
    rules: tuple[tuple[int, Rule], ...]  # by operand
    arrays: tuple[tuple[str, int], ...]  # the names and positions of operands and result to keep
    static: tuple[str, ...]  # the names of the static arguments to keep
    slope: Rule | None  # the only rule, if it is a slope: such a call can be a UnaryNode
    sparsity: Sparsity
    is_masked: bool  # its rules read values, and what they give is masked where it is not used
    is_foreign: bool  # its rules hand the gradient to a user's code, or to another library's


class Op:
    """One differentiable operation. `declare.op` says what the arguments mean."""

    def __init__(
        self,
        name: str,
        forward: Function | None,
        rules: dict[str, Any],
        *,
        joint: Function | Rule | None = None,
        memory_bound: bool = False,
        wide: bool = False,
        fresh: bool = False,
        view: bool = False,
        sparsity: Sparsity | None = None,
    ) -> None:
        self.name, self._forward = name, forward
        self.memory_bound, self.wide, self.fresh = memory_bound, wide, fresh
        self.is_elementwise = forward is None  # the library's own function
        self.view, self._sparsity = view, sparsity
        self.leaves_out = sparsity == "selection"  # it may use only some elements of an operand
        self.runs_once = False  # its rule may have effects, so one pass must not repeat it
        self.autocast: Literal["low", "full"] | None = None  # only a built-in op has a policy
        self.is_built_in = False  # its forward is pure, and its rules are linear in the gradient
        self._rules = {key: Rule.of(rule) for key, rule in rules.items() if rule is not None}
        self.joint = None if joint is None else Rule.of(joint)
        self.operands, self.variadic = list(rules), False
        self.defaults: dict[str, Any] = {}
        self._positional: list[str] = []
        if forward is not None:
            self._read_signature(forward)
        # A bit for each operand that can get a gradient; -1 has them all.
        self.differentiable = -1 if joint else sum(1 << self.operands.index(x) for x in self._rules)
        self.decides = (self.is_elementwise and name in JUMPING_OPS) or not self.differentiable
        self.forwards: dict[Adapter, Function] = _Cache(self._forward_for)
        self.plans: dict[int, Plan] = _Cache(self._plan_for)  # by a bit per tracked operand

    def _read_signature(self, forward: Function) -> None:
        self.operands = []
        for each in list(inspect.signature(forward).parameters.values())[1:]:
            if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                self.operands.append(each.name)
                self.variadic = each.kind is each.VAR_POSITIONAL
            else:
                self.defaults[each.name] = each.default
                if each.kind is each.POSITIONAL_OR_KEYWORD:
                    self._positional.append(each.name)

    def bind(self, args: tuple[Any, ...], static: dict[str, Any]) -> tuple[Any, ...]:
        """The operands of a call. Its other positional arguments join `static`."""
        count = len(args) if self.variadic else len(self.operands)
        if not static and 0 <= len(args) - count <= len(self._positional):
            static.update(zip(self._positional, args[count:], strict=False))
            return args[:count]
        named = dict(zip(self._positional, args[count:], strict=False))
        if len(args) != count + len(named) or not named.keys().isdisjoint(static):
            raise BridgeTypeError(
                f"{self.name} takes ({', '.join([*self.operands, *self._positional])}) by "
                f"position, but was given {len(args)} such arguments. Check the call."
            )
        static.update(named)
        if unknown := static.keys() - self.defaults.keys():
            raise BridgeTypeError(
                f"{self.name} has no derivative with the keyword {min(unknown)}=. Leave it out, "
                "or give the call a derivative of your own with gb.primitive."
            )
        return args[:count]

    def _forward_for(self, adapter: Adapter) -> Function:
        if self._forward is None:
            return getattr(adapter.xp, self.name)
        forward = functools.partial(self._forward, adapter.xp)
        if self.wide or (self.autocast == "low" and not adapter.narrow_matmul):
            forward = functools.partial(_in_float32, forward, adapter)
        return adapter.placed(forward)

    def _plan_for(self, tracked: int) -> Plan:
        """`tracked` has bit i set if operand i is tracked."""
        rules = tuple(
            (index, self._rules[name])
            for index, name in enumerate(self.operands)
            if tracked >> index & 1 and name in self._rules
        )
        running = [self.joint] if self.joint else [rule for _, rule in rules]
        reads = {name for rule in running for name in rule.reads}
        positions = {name: index for index, name in enumerate(self.operands)} | {"out": OUT}
        arrays = tuple((name, index) for name, index in positions.items() if name in reads)
        slope = rules[0][1] if len(rules) == 1 and rules[0][1].is_slope else None
        if slope is not None:  # a UnaryNode's values are passed by position
            arrays = tuple((name, positions[name]) for name in slope.reads if name in positions)
        static = tuple(reads & self.defaults.keys())
        sparsity = self._sparsity_of(running, bool(arrays))
        is_masked = bool(arrays) and sparsity in ("elementwise", "lanes", "matrices")
        is_foreign = not self.is_built_in and not all(rule.is_slope for rule in running)
        return Plan(self, rules, arrays, static, slope, sparsity, is_masked, is_foreign)

    def _sparsity_of(self, rules: list[Rule], reads_values: bool) -> Sparsity:
        if self._sparsity is not None:
            return self._sparsity
        if any("used" in rule.reads for rule in rules):
            return "reported"
        if all(rule.call is None for rule in rules):  # slopes of 1
            return "linear"
        if self.is_elementwise or all(rule.is_slope for rule in rules):
            return "elementwise"
        return "linear" if self.is_built_in and not reads_values else "dense"


K = TypeVar("K")
V = TypeVar("V")


class _Cache(dict[K, V]):
    """A dict that makes each missing value. Looking one up is faster than calling a function."""

    def __init__(self, make: Callable[[K], V]) -> None:
        self._make = make

    def __missing__(self, key: K) -> V:
        return self.setdefault(key, self._make(key))


def _in_float32(forward: Function, adapter: Adapter, *values: Array, **static: object) -> Any:
    """Run a forward on half-precision operands in float32, and round its result once."""
    dtypes = [adapter.dtype_of(each) if hasattr(each, "dtype") else None for each in values]
    if NARROW.isdisjoint(dtypes):
        return forward(*values, **static)
    widened = [
        adapter.cast(each, "float32") if dtype in NARROW else each
        for each, dtype in zip(values, dtypes, strict=True)
    ]
    out = forward(*widened, **static)
    narrow, *others = INEXACT.intersection(dtypes)
    if others or static.get("dtype") is not None:
        return out

    def rounded(each: Array) -> Array:
        return adapter.cast(each, narrow) if adapter.dtype_of(each) == "float32" else each

    return tuple(map(rounded, out)) if isinstance(out, tuple) else rounded(out)
