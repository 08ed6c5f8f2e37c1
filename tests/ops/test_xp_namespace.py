"""`gb.xp` as an array API namespace, and a Tensor as an ndarray's stand-in."""

import inspect

import array_api_compat
import array_api_strict as strict
import jax
import numpy as np
import pytest
import scipy.optimize
import torch
from libraries import LIBRARIES, STRICT, dtype_of, library_of
from op_inputs import GPUS, VALUES, make, read, tracked
from scipy import special

import gradbridge as gb

xp = gb.xp
EVERY = [*LIBRARIES, STRICT, *GPUS]


@pytest.mark.parametrize(
    ("ours", "standard"), [(xp, strict), (xp.linalg, strict.linalg), (xp.fft, strict.fft)]
)
def test_it_has_every_name_and_keyword_of_the_standard(ours, standard):
    extras = ("strict_flags", "StrictFlags", "Device", "__version__")
    for name in (name for name in standard.__all__ if not name.endswith(extras)):
        assert name in ours.__all__ or (name.startswith("__") and hasattr(ours, name))
        if inspect.isfunction(function := getattr(standard, name)) and name != "broadcast_shapes":
            wanted = inspect.signature(function).parameters.values()
            keywords = {
                x.name for x in wanted if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
            }
            assert keywords <= inspect.signature(getattr(ours, name)).parameters.keys(), name


def test_it_has_no_public_name_by_accident():
    for module in (xp, xp.linalg, xp.fft):
        assert {name for name in vars(module) if not name.startswith("_")} == set(module.__all__)


@pytest.mark.parametrize("library", EVERY)
def test_code_written_against_the_standard_is_differentiated(library):
    def rayleigh(x):
        xp = array_api_compat.array_namespace(x)
        assert xp.float32 == x.dtype != xp.float64
        assert xp.isdtype(x.dtype, "real floating")
        weights = xp.arange(1, 4, dtype=x.dtype, device=x.device)
        total = xp.zeros((), dtype=x.dtype, device=x.device)
        total += xp.vecdot(x, (xp.eye(3, dtype=x.dtype, device=x.device) * weights) @ x)
        return total + xp.finfo(x.dtype).eps.item()

    grad = gb.grad(rayleigh)(make(library, [1, 1, 2], "float32"))
    np.testing.assert_allclose(read(grad), [2, 4, 12])


@pytest.mark.parametrize(
    "call",
    [
        "zeros((2, 3))",
        "ones(2, dtype=xp.int8)",
        "full((2,), 7)",
        "eye(2, 3, k=1)",
        "arange(5)",
        "arange(1, 2, 0.25)",
        "linspace(0, 1, 4, endpoint=False)",
        "asarray([[1, 2.5]], dtype=xp.float32)",
        "asarray(True)",
        "fft.fftfreq(5, d=0.5)",
        "fft.rfftfreq(4)",
        "full_like(xp.arange(3), 2)",
        "zeros_like(xp.ones(2), dtype=xp.bool)",
        "from_dlpack(np.arange(3.0))",
        "unique_counts(xp.asarray([2, 1, 2])).counts",
    ],
)
def test_creation_gives_tensors_with_numpys_values(call):
    found, expected = (eval(f"xp.{call}", {"xp": each, "np": np}) for each in (xp, np))
    assert type(found) is gb.Tensor
    np.testing.assert_array_equal(found.data, expected, strict=True)


def test_a_device_or_dtype_object_chooses_the_library():
    second = jax.devices("cpu")[1]
    for made, library, dtype in [
        (xp.ones(2, dtype=torch.bfloat16), "torch", "bfloat16"),
        (xp.ones(2, device=torch.device("cpu")), "torch", "float32"),
        (xp.asarray(np.ones(2), device=torch.device("cpu")), "torch", "float64"),
        (xp.arange(2, device=second), "jax", "int32"),
        (xp.ones(2, dtype=xp.bfloat16), "numpy", "bfloat16"),
    ]:
        assert (library_of(made), dtype_of(made)) == (library, dtype)
    x = tracked("jax", [1.0, 2.0])
    moved = x.to_device(second)
    (moved * xp.full(2, 3.0, device=moved.device)).sum().backward()
    assert (moved.device, x.grad.device, x.grad.tolist()) == (second, x.device, [3, 3])


def test_dtype_questions_are_answered_for_any_library():
    half = tracked("torch", [1.0], "bfloat16")
    assert xp.result_type(half, 1.0) == xp.bfloat16
    assert xp.result_type(xp.float32, np.int64) == np.float64
    assert float(xp.finfo(half).eps) == 2**-7
    assert xp.iinfo(torch.int8).max == 127
    assert xp.isdtype(half.dtype, ("bool", "numeric"))
    assert not xp.isdtype(xp.uint8, ("signed integer", xp.int8))
    assert (xp.can_cast(half, xp.float32), xp.can_cast(xp.float64, torch.float32)) == (True, False)


@pytest.mark.parametrize("library", EVERY)
def test_plain_arrays_give_plain_arrays(library):
    x = make(library, VALUES["a"], "float32")
    for result in (xp.gelu(x), xp.sum(x, axis=0), xp.zeros_like(x), *xp.unstack(xp.stack([x, x]))):
        assert type(result) is type(x)


@pytest.mark.parametrize(
    "copy",
    ["x.copy()", "np.copy(x)", "x.flatten()", "x.astype(x.dtype)", "xp.asarray(x, copy=True)"],
)
def test_a_copy_of_a_leaf_survives_an_optimiser_step(copy):
    x = tracked("numpy", [1.0, 2.0])
    before = eval(copy)
    x.data = x.data * 2
    assert before.tolist() == [1, 2]


def test_an_index_edited_after_use_leaves_the_gradient_alone():
    x, index, mask = (
        tracked("numpy", [1.0, 2.0, 3.0]),
        np.array([0, 0]),
        np.array([True, False, True]),
    )
    total = x[index].sum() + np.where(mask, x, 0).sum() + x[mask].sum()
    index[:], mask[:] = 1, True
    total.backward()
    assert x.grad.tolist() == [4, 0, 2]


def test_python_protocols():
    x = tracked("torch", VALUES["a"])
    assert (len(x), x.size, x.itemsize, x.nbytes) == (2, 6, 4, 24)
    assert (x == None, x != "text", x[0, 0] in x, 9 in x) == (False, True, True, False)  # noqa: E711
    assert {x: 1}[x] == 1
    assert not np.iterable(x[0, 0])
    assert round(x[0, 0], 1).item() == pytest.approx(round(VALUES["a"][0, 0], 1))


def gaussian_process(theta):
    times = np.linspace(0, 3, 12)
    data = np.sin(2 * times)
    scale, length, noise = np.exp(theta)
    kernel = scale * np.exp(-0.5 * np.subtract.outer(times, times) ** 2 / length**2)
    lower = np.linalg.cholesky(kernel + noise * np.eye(len(times)))
    white = np.linalg.solve(lower, data)
    return 0.5 * white.dot(white) + np.sum(np.log(np.diag(lower)))


def heat_equation(theta):
    u = np.interp(np.linspace(0, 1, 16), [0, 0.4, 1], theta)
    for _ in range(10):
        u += 0.1 * np.cosh(theta[0]) * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
    return np.trapezoid(np.gradient(u) ** 2) + np.abs(np.fft.rfft(u)[1:4]).mean()


def mixture(theta):
    data = np.array([[-1.0], [0.3], [2.0]])
    log_weights = np.log(np.hstack([special.expit(theta[0]), special.expit(-theta[0])]))
    return -np.logaddexp.reduce(log_weights - (data - theta[1:]) ** 2, axis=1).sum()


@pytest.mark.parametrize("function", [gaussian_process, heat_equation, mixture])
def test_a_scientists_function_runs_unchanged(function):
    theta = np.array([0.3, -0.4, -1.0])
    value, grad = gb.value_and_grad(function)(theta)
    assert value == pytest.approx(function(theta))
    np.testing.assert_allclose(grad, scipy.optimize.approx_fprime(theta, function), atol=1e-5)


def test_it_behaves_as_the_version_that_it_declares():
    assert xp.__array_api_version__ == "2025.12"
    for call in ("meshgrid(x)", "broadcast_arrays(x)", "__array_namespace_info__().devices()"):
        assert type(eval(f"xp.{call}", {"xp": xp, "x": xp.ones(2)})) is tuple
    assert xp.searchsorted(xp.arange(3.0), 1.5) == 2
    assert xp.expand_dims(xp.ones(2), axis=(0, 2)).shape == (1, 2, 1)


@pytest.mark.parametrize(
    "call",
    [
        *(
            "conj(x)",
            "pad(x, 0)",
            "tile(x, 1)",
            "tile(x[:1], 3)",
            "repeat(x, 1)",
            "repeat(x[0], 3)",
        ),
        *(
            "full_like(x, x[0])",
            "full(3, x[0])",
            "clip(x, None, None)",
            "roll(x, 0)",
            "concat([x])",
            "sort(x)",
        ),
    ],
)
def test_what_numpy_would_copy_takes_a_write_alone(call):
    def written(x, xp=xp):
        x = x * 1
        result = eval(f"xp.{call}", {"xp": xp, "x": x})
        result[0] = 7 * x[1]
        x[2] = 0
        return np.sum(x * result)

    x = np.array([1.0, 2.0, 4.0])
    assert gb.value_and_grad(written)(x)[0] == written(x.copy(), np)
    gb.check_grads(written, (gb.tensor(x),))
