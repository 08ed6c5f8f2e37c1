"""Who holds a GPU's memory. Each library keeps a pool, from which no other can allocate."""

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.types import Pool

_HEADING = "GPU memory that each library holds:"


def describe() -> list[str]:
    """A line for each pool of each library in use."""
    return [_line(each.name, pool) for each in registry.in_use() for pool in each.pools()]


def _line(library: str, pool: Pool) -> str:
    size = f"{pool.used / 2**30:.2f} GiB in use"
    if pool.held is not None:
        size = f"{pool.held / 2**30:.2f} GiB, with {size}"
    return f"{library} on {pool.device}: {size}. {pool.remedy}".rstrip()


def explain(error: Exception) -> None:
    """If a library ran out of GPU memory, add to its error who holds that memory.

    The error keeps its type, by which programs catch it to retry with a smaller batch.
    """
    if not any(adapter.is_out_of_memory(error) for adapter in registry.in_use()):
        return
    told = " ".join([str(error), *getattr(error, "__notes__", ())])
    if _HEADING in told or not (lines := describe()):  # a nested call has explained it
        return
    explanation = "\n  ".join([_HEADING, *lines])
    # In the message if possible, since only that survives the way out of a compiled program.
    error.args = (f"{error}\n{explanation}",)
    if _HEADING not in str(error):
        error.add_note(explanation)
