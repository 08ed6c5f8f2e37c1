"""What a `gb.checkpointing` block asks for, and which block the running code is in."""

from contextvars import ContextVar

from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._saving.offload import Offloader


class Policy:
    """The options of one entry into a block. `outer` is the policy of the block around it."""

    __slots__ = ("balanced", "compress", "ended", "offloader", "outer", "packs")

    def __init__(self, *, balanced: bool, compress: bool, offload: bool) -> None:
        self.balanced, self.compress = balanced, compress
        self.offloader = Offloader() if offload else None
        self.packs = compress or offload  # a stored value may leave its own memory
        self.outer, self.ended = current_policy(), False

    def start(self, undo: Undo) -> None:
        undo.append(self._end)
        _INNERMOST.set(self)

    def _end(self) -> None:
        # Generators and tasks end in any order, so another context may still hold this policy.
        self.ended = True
        _INNERMOST.set(current_policy())


_INNERMOST: ContextVar[Policy | None] = ContextVar("gradbridge policy", default=None)


def current_policy() -> Policy | None:
    policy = _INNERMOST.get()
    while policy is not None and policy.ended:
        policy = policy.outer
    return policy


def check_storage(compress: object, offload: object) -> None:
    """Raise unless these are valid values of the options of those names."""
    for option, given, choice in ("compress", compress, "int8"), ("offload", offload, "cpu"):
        if given is not None and not (isinstance(given, str) and given == choice):
            raise BridgeValueError(f'There is no {option}={given!r}. Pass "{choice}" or None.')
