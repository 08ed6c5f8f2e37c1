"""Names for torch's objects that have no public class."""

from typing import Any, TypeAlias

Context: TypeAlias = Any  # the `ctx` of an `autograd.Function`
Operator: TypeAlias = Any  # one overload of an operator, as a dispatch mode gets it
