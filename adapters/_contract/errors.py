"""Our errors. Each says what was found, why it cannot go on, and what to do."""


class BridgeError(Exception):
    """Base of every error that gradbridge raises.

    Each error is also the fitting builtin: `TypeError`, `ValueError`, `IndexError`, `BufferError`,
    `ImportError`, `MemoryError` or `RuntimeError`.
    """


class BridgeTypeError(BridgeError, TypeError):
    """The wrong kind of object, array or dtype."""


class BridgeValueError(BridgeError, ValueError):
    """The right kind of thing, with a value that cannot be used."""


class BridgeIndexError(BridgeError, IndexError):
    """An index that does not fit its array."""


class BridgeBufferError(BridgeError, BufferError):
    """Memory that was to be shared cannot be."""


class BridgeImportError(BridgeError, ImportError):
    """A library is not installed."""


class BridgeRuntimeError(BridgeError, RuntimeError):
    """The state of a graph, an array or the machine rules the call out."""


class BridgeMemoryError(BridgeError, MemoryError):
    """A result cannot fit in memory."""
