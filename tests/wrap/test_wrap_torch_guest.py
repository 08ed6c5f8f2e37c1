"""Every derivative of a torch function, batched or forward, is that of plain backward in a loop.

With GRADBRIDGE_ALL_CASES=1, torch's own op and module samples are swept too. They need the package
expecttest.
"""

import itertools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import close
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from wrap_routes import raises

import gradbridge as gb
from gradbridge._wrap import dispatch
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.skeletons import BARE
from gradbridge.adapters._calls.staged import StagedCall
from gradbridge.adapters._calls.steps import VALUE
from gradbridge.adapters._calls.types import Spec
from gradbridge.adapters._contract import registry
from gradbridge.adapters._torch import batching, private

X = np.array([[0.3, -1.2, 0.8], [1.1, 0.4, -0.6]], "float32")
INDICES = torch.tensor([[0, 0], [1, 1]])


def fast_path(x):
    with torch.set_grad_enabled(x.requires_grad):
        return x.sin()


def hooked(x):
    y = x * x
    y.register_hook(torch.neg)
    return y


def hooked_if_tracked(x):
    return hooked(x) if x.requires_grad else x * x


def with_a_module_hook(x):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    return module(x)


def with_a_constant(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


def inner_gradient(x):
    return torch.autograd.grad((x**3).sum(), x, create_graph=True)[0]


def constant_gradient(x):
    z = torch.ones(3, requires_grad=True)
    return x * torch.autograd.grad((x * z).sin().sum(), z)[0]


def retaining(x):
    (y := x.cos()).retain_grad()
    return y


def padded(x):
    return F.embedding(torch.tensor([0, 1, 0]), x[:, None], padding_idx=0)[:, 0]


def checkpointed(x):
    return checkpoint(torch.sin, x * 1, use_reentrant=False)


def at_an_offset(x):
    return x.as_strided((2,), (1,), 1) ** 2


def saving_rounded(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved):
        return x * x


FUNCTIONS = [fast_path, hooked, hooked_if_tracked, with_a_module_hook, with_a_constant]
FUNCTIONS += [inner_gradient, constant_gradient, retaining, padded, checkpointed, F.hardsigmoid]
FUNCTIONS += [at_an_offset, saving_rounded]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_each_transformation_gives_plain_backward(fn):
    jacobians = [torch.autograd.functional.jacobian(fn, torch.tensor(x)).numpy() for x in X]
    f, sums = gb.wrap(fn, "torch"), np.sum(jacobians, 1)
    close(jax.vmap(jax.grad(lambda x: f(x).sum()))(X), sums)
    close(jax.grad(lambda x: jax.vmap(f)(x).sum())(X), sums)
    close(jax.jit(jax.grad(lambda x: f(x).sum()))(X[0]), sums[0])
    for jacobian in jax.jacrev, jax.jacfwd:
        close(jax.vmap(jacobian(f))(X), jacobians)


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(torch.linalg.cholesky, id="cholesky"),
        pytest.param(lambda x: torch.linalg.eigh(x)[1] ** 2, id="eigh"),
        pytest.param(
            lambda x: x.scatter_reduce(0, INDICES, x.flip(1), "prod", include_self=False),
            id="scatter_reduce",
        ),
        pytest.param(lambda x: F.max_unpool1d(x, INDICES, 2), id="max_unpool"),
    ],
)
def test_forward_mode_agrees_with_backward_where_torchs_own_does_not(fn):
    x = np.array([[2, 0.5], [0.5, 1]], "float32")
    expected = torch.autograd.functional.jacobian(fn, torch.tensor(x))
    close(jax.jacfwd(gb.wrap(fn, "torch"))(x), expected)


def test_a_trial_without_values_fails_quietly(monkeypatch):
    logged = []
    monkeypatch.setattr(private.FAKE_TENSOR_LOG, "callHandlers", logged.append)

    def fn(x):
        return x @ x if type(x) is not torch.Tensor else x * x  # of the wrong shape for that

    close(jax.jit(jax.grad(lambda x: gb.wrap(fn, "torch")(x).sum()))(X), 2 * X)
    assert not logged and not private.FAKE_TENSOR_LOG.filters
    (fake,) = private.fake_tensors([Spec(X.shape, "float32")], lambda _: torch.float32)
    with pytest.raises(RuntimeError):
        fn(fake)
    assert logged


def test_plain_functions_are_still_batched():
    calls, model = (
        [],
        nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU()).requires_grad_(False),
    )
    f = gb.wrap(lambda x: calls.append(1) or (model(x)[1:] ** 2).sum(), "torch")
    slopes = jax.jit(jax.vmap(jax.vmap(jax.grad(f)))).lower(np.stack([X, X])).compile()
    calls.clear()
    found = slopes(np.stack([X, X]))
    assert len(calls) == 1
    close(found[1, 1], jax.grad(f)(X[1]))


class OwnForwardMode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.detach().numpy())
        return x.sin()

    @staticmethod
    def jvp(ctx, tangent):
        return torch.from_numpy(tangent.detach().numpy() * ctx.slope)


def test_forward_mode_is_the_functions_own():
    close(jax.jvp(gb.wrap(OwnForwardMode.apply, "torch"), (X,), (X,))[1], np.cos(X) * X)


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / (x.var(axis, keepdims=True) + 0.25) ** 0.5


NORMS = {
    "layer": (lambda x: F.layer_norm(x, (3,), eps=0.25), lambda x: standardized(x, 1)),
    "batch": (
        lambda x: F.batch_norm(x, None, None, training=True, eps=0.25),
        lambda x: standardized(x, 0),
    ),
    "instance": (lambda x: F.instance_norm(x[None], eps=0.25)[0], lambda x: standardized(x, 1)),
    "group": (lambda x: F.group_norm(x, 1, eps=0.25), lambda x: standardized(x, 1)),
    "rms": (
        lambda x: F.rms_norm(x, (3,), eps=0.25),
        lambda x: x / ((x * x).mean(1, keepdims=True) + 0.25) ** 0.5,
    ),
    "weight": (
        lambda x: torch._weight_norm(x, x[:, :1] * 1),
        lambda x: x * x[:, :1] / (x * x).sum(1, keepdims=True) ** 0.5,
    ),
}


def along_a_line(f, to_array):
    return lambda t: (f(to_array(X) + t * to_array(X**2)) ** 2 * to_array(X + 2)).sum()


def forward(f):
    return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]


@pytest.mark.parametrize("name", NORMS)
def test_norms_at_higher_orders(name):
    f = gb.wrap(along_a_line(NORMS[name][0], torch.tensor), "torch")
    plain, grad = along_a_line(NORMS[name][1], jnp.asarray), jax.grad
    second, third = (jax.jit(x)(0.2) for x in (grad(grad(plain)), grad(grad(grad(plain)))))
    for found in grad(forward(f)), forward(grad(f)), forward(forward(f)):
        close(found(0.2), second, 1e-3)
    for found in grad(grad(grad(f))), forward(grad(grad(f))):
        close(found(0.2), third, 1e-3)


@pytest.mark.parametrize("name", NORMS)
def test_on_the_tape_a_norms_higher_derivative_is_right_or_raises(name):
    f = gb.wrap(along_a_line(NORMS[name][0], torch.tensor), "torch")
    second = jax.grad(jax.grad(along_a_line(NORMS[name][1], jnp.asarray)))
    if name != "weight":
        close(gb.grad(gb.grad(f))(0.2), jax.jit(second)(0.2), 1e-3)
    if name in ("group", "rms"):
        close(gb.grad(gb.grad(gb.grad(f)))(0.2), jax.jit(jax.grad(second))(0.2), 1e-3)
    else:
        with raises("fused norm"):
            gb.grad(gb.grad(f if name == "weight" else gb.grad(f)))(0.2)


def test_a_fused_norm_that_cannot_be_written_out_raises():
    fused = gb.wrap(
        lambda t: torch.native_layer_norm(t * torch.tensor(X), (3,), None, None, 1)[0][0, 0],
        "torch",
    )
    with raises("fused norm"):
        jax.grad(forward(fused))(0.2)


def disagreements(fn, tensors):
    """The transformations of `fn(*tensors)` whose result is not that of plain backward."""

    def first(*arguments):
        results = pytree.tree_leaves(fn(*arguments))
        return next(x for x in results if torch.is_tensor(x) and x.is_floating_point())

    try:
        torch.manual_seed(0)
        state, y = torch.get_rng_state(), first(*tensors)
        jacobians = torch.autograd.functional.jacobian(
            lambda *x: first(*(y * 1 for y in x)), tuple(tensors)
        )
        usable = torch.equal(state, torch.get_rng_state()) and 0 < y.numel() <= 64
        if (
            not usable
            or y.layout is not torch.strided
            or not all(each.isfinite().all() for each in jacobians)
        ):
            return []
    except Exception:  # torch itself has no such derivative
        return []
    arrays, jacobians = [x.detach().numpy() for x in tensors], [each.numpy() for each in jacobians]
    pushed = sum(np.tensordot(j, x, x.ndim) for j, x in zip(jacobians, arrays, strict=True))
    sums = [np.stack([each.sum(tuple(range(y.ndim)))] * 2) for each in jacobians]

    # The steps that JAX would apply, without the time that it takes to compile for each shape.
    guest, count = dispatch.guest_of(registry.named("torch")), len(arrays)
    dtypes = [x.dtype.name for x in arrays]
    call = Call(WrappedFunction(first, guest.adapter), registry.NUMPY, BARE, dtypes)
    pull, push = (VALUE.derived(x, count, range(count), [0]) for x in (False, True))
    basis, twice = np.eye(y.numel()).reshape(-1, *y.shape), [np.stack([x, x]) for x in arrays]
    rows = [each.reshape(y.numel(), *x.shape) for each, x in zip(jacobians, arrays, strict=True)]
    wrong = []
    for name, job, expected in (
        ("jacrev", pull.batched([*arrays, basis], [False] * count + [True], np), rows),
        ("jvp", (push, arrays * 2), [pushed]),
        ("vmap", pull.batched([*twice, np.ones(y.shape)], [True] * count + [False], np), sums),
    ):
        try:
            pairs = zip(StagedCall(guest, call, None).run(*job), expected, strict=True)
            if not all(np.allclose(a, b, 1e-6, 1e-6) for a, b in pairs):
                wrong.append(name)
        except Exception as error:
            if name != "jvp":  # for which torch may have neither a rule nor a second derivative
                wrong.append(f"{name}: {error!s:.80}")
    return wrong


def with_tensors_apart(fn, *tree):
    leaves, structure = pytree.tree_flatten(tree)
    dense = [torch.is_tensor(x) and x.layout is torch.strided for x in leaves]
    slots = [i for i, x in enumerate(leaves) if dense[i] and x.is_floating_point()]

    def call(*tensors):
        given = dict(zip(slots, tensors, strict=True))
        return fn(
            *pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        )

    return call, [leaves[i].detach().contiguous() for i in slots]


def samples_of_ops():
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.supports_autograd and op.supports_dtype(torch.float64, "cpu"):
            samples = op.sample_inputs("cpu", torch.float64)
            for each in itertools.islice(
                samples, 12 if op.name.split(".")[-1] in batching.PLAIN else 4
            ):
                call = lambda x, args, kwargs, op=op: op.op(x, *args, **kwargs)  # noqa: E731
                yield op.name, *with_tensors_apart(call, each.input, each.args, each.kwargs)


def samples_of_modules():
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        samples = info.module_inputs_func(info, "cpu", torch.float64, False, False)
        for each in itertools.islice(samples, 0 if info.is_lazy else 3):
            made, given = each.constructor_input, each.forward_input
            module = info.module_cls(*made.args, **made.kwargs).double().eval()
            call = lambda *tree, module=module: torch.func.functional_call(module, *tree)  # noqa: E731
            parameters = dict(module.named_parameters())
            yield info.name, *with_tensors_apart(call, parameters, given.args, given.kwargs)


if os.environ.get("GRADBRIDGE_ALL_CASES"):

    @pytest.mark.parametrize("samples", [samples_of_ops, samples_of_modules])
    def test_torchs_own_samples(samples):
        wrong = set()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, fn, tensors in samples():
                if 0 < sum(map(torch.numel, tensors)) <= 600:
                    wrong |= {(name, each) for each in disagreements(fn, tensors)}
        assert not wrong, "\n".join(map(str, sorted(wrong)))


def test_a_fallback_is_taken_only_by_the_examples_that_fail():
    def factor(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return torch.linalg.cholesky(x + 10)

    batch = np.array([4, -1], "float32").reshape(2, 1, 1)
    close(jax.vmap(gb.wrap(factor, "torch"))(batch).ravel(), [2, 3])


def test_a_hook_on_what_the_examples_share_sees_each_of_them():
    def clipped(w, x):
        if (w := w * 1).requires_grad:
            w.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        return w @ x

    f = jax.vmap(gb.wrap(clipped, "torch"), (None, 0))
    close(jax.grad(lambda w: f(w, X).sum())(X[0]), X.clip(-0.5, 0.5).sum(0))


def test_forward_mode_through_a_clipped_gradient_raises():
    def clipped(x):
        (y := x * 1).register_hook(lambda grad: grad.clamp(-2, 2))
        return y * 3

    f = gb.wrap(clipped, "torch")
    close(jax.grad(f)(1.0), 2)
    with pytest.raises(RuntimeError, match="not linear in its gradient"):
        jax.jvp(f, (1.0,), (1.0,))


def test_a_cache_keeps_nothing_of_the_trial():
    cache = {}
    f = gb.wrap(lambda x: x * cache.setdefault("first", x.detach() * 1), "torch")
    slope = jax.jit(jax.grad(f))
    assert [slope(x) for x in (8.0, 3.0)] == [8, 8] and cache["first"] == 8
