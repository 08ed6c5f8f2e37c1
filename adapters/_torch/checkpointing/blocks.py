"""Putting the recorder on torch's stacks of modes and hooks, and taking it off again.

The stacks belong to the thread, while blocks belong to tasks and generators, which end them in any
order. So a thread has one recorder, and each start or end sets the stacks to what the open blocks
need. That can be repeated, after an interrupt at any line.
"""

import functools
from collections.abc import Callable

import torch

from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._saving.policy import Policy, current_policy
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.checkpointing.memory import layout_of, plain_storage, viewed
from gradbridge.adapters._torch.checkpointing.precision import SaveClassifier
from gradbridge.adapters._torch.checkpointing.recorder import Recorder
from gradbridge.adapters._torch.checkpointing.values import TorchRecipe
from gradbridge.adapters._torch.operators import OperatorInfo


def block() -> Block[None]:
    """Apply the current policy to what torch saves on this thread."""
    return Block(_start)


def _start(undo: Undo) -> None:
    policy = current_policy()
    # Whoever already decides what is saved stays in charge: the compiler, torch.func,
    # torch.utils.checkpoint or save_on_cpu.
    if policy is None or torch.compiler.is_compiling() or not private.hooks_allowed():
        return
    recorder = _installed() or (Recorder() if _needs_hooks(policy) else None)
    if recorder is None or (private.top_hooks(True) and not recorder.in_charge()):
        return
    undo.append(functools.partial(_end, recorder, policy))
    if policy.compress and recorder.classifier is None:
        recorder.classifier = SaveClassifier()
    recorder.policies.append(policy)
    if _installed() is None:
        private.push_mode(recorder)
    _arrange(recorder)


def _end(recorder: Recorder, policy: Policy) -> None:
    if policy in recorder.policies:
        recorder.policies.remove(policy)
    try:
        if recorder.classifier is not None:
            recorder.classifier.flush()
    finally:
        if _installed() is recorder:  # only its own thread can take it off the stack
            _arrange(recorder)


def _needs_hooks(policy: Policy) -> bool:
    return policy.balanced or policy.packs


def _installed() -> Recorder | None:
    return next((mode for mode in private.modes() if type(mode) is Recorder), None)


def _arrange(recorder: Recorder) -> None:
    """Set torch's stacks to what the open blocks need.

    An inner "none" takes the hooks off, since torch.func refuses to run under any. The mode stays
    until the last block ends, as it must see every write.
    """
    outer = [policy.outer for policy in recorder.policies]
    hooked = any(_needs_hooks(policy) and policy not in outer for policy in recorder.policies)
    settled = recorder.in_charge() if hooked else private.top_hooks(True) is None
    if private.hooks_allowed() and not settled:
        others = []
        while (hooks := private.top_hooks(True)) is not None:  # ours belong below any others
            private.pop_hooks()
            if hooks[0] != recorder.pack:
                others.append(hooks)
        for hooks in reversed([*others, (recorder.pack, recorder.unpack)] if hooked else others):
            private.push_hooks(*hooks)
    if not any(map(_needs_hooks, recorder.policies)):
        recorder.close()
        private.set_modes([mode for mode in private.modes() if mode is not recorder])


def offer(tensor: torch.Tensor, remake: Callable[[], torch.Tensor], nbytes: int) -> None:
    """Tell an enclosing block that `remake`, which pins `nbytes`, gives this new tensor again."""
    recorder = _installed()
    if recorder is None or not recorder.in_charge() or (storage := plain_storage(tensor)) is None:
        return
    layout, size = layout_of(tensor), storage.nbytes()

    def laid_out_alike() -> torch.Tensor:
        with torch.no_grad():
            again = remake()
        if layout_of(again) == layout and again.untyped_storage().nbytes() == size:
            return again
        return viewed(again.new_empty(size, dtype=torch.uint8), layout).copy_(again)

    recipe = TorchRecipe(OperatorInfo("transfer", laid_out_alike), [], {}, [], layout)
    recipe.pinned = nbytes
    recorder.offer(tensor, recipe)
