"""The ops of the tape, by family. `docs/adding-an-op.md` explains how one is declared.

A function named `_vjp` or `_grad` is a rule that turns the gradient of an op's result into that of
an operand. One named `_slope` gives an elementwise op's derivative, and the engine multiplies by
it.
"""
