"""`memory_budget`: one line that makes a model's training step fit."""

from typing import Literal

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.autograd import BudgetPlan
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._saving.policy import check_storage
from gradbridge.adapters._saving.sizes import parse_size


def memory_budget(
    model: object,
    budget: int | float | str | None = None,
    *,
    compress: Literal["int8"] | None = None,
    offload: Literal["cpu"] | None = None,
) -> BudgetPlan:
    """Keep the training steps of a torch model within a memory budget, at the least cost in time.

    Train as before. The first step of each shape is measured, while it holds as little as it can.
    Later steps redo in backward only the modules that are cheapest for the bytes that they free.
    Calls under `torch.no_grad()` are left alone.

    Args:
        model: A `torch.nn.Module`. A second budget on it replaces the first.
        budget: The peak of a forward and its backward, above what was allocated when the forward
            began. It is a number of bytes, or a string such as "12GiB" or "500 MB". With None, on
            a CUDA GPU, it is what is free at each step, less a margin.
        compress: "int8" lets the plan store activations in 8 bits, which makes the gradients
            approximate. Without it, they have plain torch's bits.
        offload: "cpu" lets the plan move the inputs of redone modules to pinned host memory.

    Returns:
        The plan. Printing it shows what is redone, the expected peak and the cost. Its `remove()`
        takes the budget off the model.

    Raises:
        BridgeError: At once, if an argument is invalid, if the model is compiled as a whole or lies
            on several GPUs, or if there is neither a budget nor a CUDA GPU. From the first
            backward, if the budget cannot be met: the error gives the least budget that can, and
            what takes that memory. From any backward, if a module that is run again depends on
            state that cannot be rewound, such as an iterator or a clock.
    """
    check_storage(compress, offload)
    nbytes = None if budget is None else parse_size(budget)
    for adapter in registry.in_use():
        if plan := adapter.memory_budget(model, nbytes, bool(compress), bool(offload)):
            return plan
    raise BridgeTypeError(
        f"gb.memory_budget needs a torch.nn.Module, and was given a {type(model).__name__}. "
        'For a function, or for the tape, use `with gb.checkpointing("balanced"):`.'
    )
