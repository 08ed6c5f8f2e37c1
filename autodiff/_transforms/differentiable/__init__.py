"""`gb.differentiable`: it runs the user's code from rewritten source, to see what a Tensor cannot.

Three terms recur. To *follow* a function is to run its rewritten copy. The *plain call* is the
user's function on plain arrays, whose values and errors are to be matched. A *buffer* is a plain
array that tracked values have been written to.

Start with `rewrite.py`, which sends each operation to a function of `hooks.py`, and with
`calls.py`, which chooses what runs for each callee. `running.py` begins and ends a call.
"""
