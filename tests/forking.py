"""Starting the two ranks of a distributed test."""

import gc
import multiprocessing
import sys
from pathlib import Path


def run_two_ranks(main):
    """Run `main(folder, rank)` for ranks 0 and 1, with the command line's folder, and exit.

    Imports take as long as the tests, so the second rank is forked after them.
    """
    gc.freeze()
    folder = Path(sys.argv[1])
    other = multiprocessing.get_context("fork").Process(target=main, args=(folder, 1), daemon=True)
    other.start()
    main(folder, 0)
    other.join()
    sys.exit(other.exitcode)
