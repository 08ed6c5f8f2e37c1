"""One function that writes, over each library whose arrays can be written."""

import numpy as np
import pytest
from libraries import STRATEGIES, STRICT, close, make
from stirring import X, by_tape, by_torch, stir

import gradbridge as gb


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("library", ["numpy", "torch", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_tensors_are_written_as_their_librarys_arrays_are(library, strategy, order):
    x = gb.convert(X, library, copy=True)
    with gb.checkpointing(strategy):
        found = by_tape(order)(x)
    close(gb.convert(found, "numpy"), by_torch(order), 1e-12)
    close(gb.convert(x, "numpy"), X, 0)


@pytest.mark.parametrize("library", ["jax", STRICT])
def test_tensors_over_other_libraries_stay_values(library):
    def rebinds(x):
        before = x
        x *= x
        return (x + before).sum()

    close(gb.grad(rebinds)(make(library, [1, 2])), [3, 5])
    with pytest.raises(gb.BridgeError, match=rf"over {library} never change.*x\.at\[key\]"):
        gb.grad(stir)(make(library, X))


def test_a_write_never_reaches_jaxs_memory():
    def clear(x):
        np.add.at(x, [0], 5.0)
        x[1] = 0
        return x.sum()

    held = make("jax", [1, 2, 3])
    close(gb.grad(clear)(gb.convert(held, "numpy")), [1, 0, 1])
    with pytest.raises(gb.BridgeError, match="never change"):
        np.add.at(gb.tensor(held, copy=False), [0], 5.0)
    close(held, [1, 2, 3], 0)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "copy",
    [
        *(np.copy, np.zeros_like, np.sort, np.fft.fft2, np.conj, np.unwrap, np.sin),
        lambda x: np.full_like(x, x[0, 0]),
        lambda x: np.gradient(x)[1],
        lambda x: np.tile(x, 1),
        lambda x: np.tile(x, 2),
        lambda x: np.pad(x, 1),
    ],
)
def test_a_result_has_the_layout_that_decides_what_is_a_view(copy, order):
    def run(x):
        made = copy(x.T)
        made.ravel(order)[1] = x[1, 1]
        return made

    x = np.arange(6.0).reshape(2, 3)
    close(gb.vjp(run, x)[0], run(x), 1e-12)
