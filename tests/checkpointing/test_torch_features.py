"""The rest of torch under "balanced": unusual tensors, higher orders, and nesting."""

import functools
import inspect

import pytest
import torch
from replay_checks import (
    assert_like_plain,
    assert_same_bits,
    balanced,
    bf16,
    grads,
    leaf,
    plain,
    score,
    transformer,
)
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradbridge as gb


def check(forward, *, dtype=None):
    """The value and the gradient of a function of one matrix must have plain torch's bits."""

    def run(strategy):
        w = leaf(6, 6, dtype=dtype)
        with strategy():
            output = forward(w)
            loss = output.abs().sum()
        return output, grads(loss, [w])

    assert_like_plain(run)


def in_place_on_views(w):
    h = w * 2
    h[1:4].mul_(3)
    h.T[0].sigmoid_()
    return (h + 1).sin()


VIEWS = {
    "transposed": lambda w: (w + 1).T.sin() @ (w * 2)[:, 1:],
    "stepped": lambda w: (w + 1)[::2, 1::3].sin().exp(),
    "expanded": lambda w: (w + 1)[2].expand(5, 6).sin(),
    "overlapping": lambda w: (w + 1).flatten().unfold(0, 4, 2).sin(),
    "split": lambda w: torch.mul(*(w + 1).chunk(2, 1)),
    "diagonal": lambda w: (w + 1).diagonal(1).sin(),
    "empty": lambda w: (w + 1)[:0].sin().exp().sum() + w,
    "other dtype": lambda w: w * (w + 1).detach().view(torch.int32).remainder(7),
    "bits of a result": lambda w: (
        w.flatten().repeat(2) * (w + 1).detach().view(torch.int16).flatten()
    ),
    "as complex": lambda w: torch.view_as_complex((w + 1).view(6, 3, 2)).sin(),
    "in place": in_place_on_views,
}


@pytest.mark.parametrize("forward", VIEWS.values(), ids=VIEWS)
def test_views(forward):
    check(forward)


COMPLEX = {
    "conjugate saved": lambda z: (z + 1).conj() @ z.exp().mH,
    "conjugate read": lambda z: (z.conj() * 2j).sin() * z.exp().conj().clone(),
    "negated": lambda z: (z * 2).conj().imag.sin() * z.real.exp(),
    "cast": lambda z: z.conj().to(torch.complex128).sin(),
    "in place on a conjugate": lambda z: (z + 1).conj().mul_(2j).sin(),
    "fft": lambda z: torch.fft.hfft(z.exp()).sin(),
    "a kernel that conjugates": lambda z: torch.linalg.pinv(z.exp()),
}


@pytest.mark.parametrize("forward", COMPLEX.values(), ids=COMPLEX)
def test_complex_tensors(forward):
    check(forward, dtype=torch.complex64)


SPARSE = {
    "coo": lambda w: torch.sparse.mm(w.relu().to_sparse() * 2, w.exp()).sin(),
    "pointwise": lambda w: (w.relu().to_sparse().double() * 2).to_dense().sin(),
    "values": lambda w: (w.relu().to_sparse() * 2).coalesce().values().sin().exp(),
    "csr": lambda w: (torch.eye(6).to_sparse_csr() @ w.exp()).sin(),
    "gradient": lambda w: nn.functional.embedding(torch.tensor([1, 4, 1]), w, sparse=True).sin(),
}


@pytest.mark.filterwarnings("ignore:Sparse:UserWarning")
@pytest.mark.parametrize("forward", SPARSE.values(), ids=SPARSE)
def test_sparse_tensors(forward):
    check(forward)


def test_an_edited_sparse_tensor_raises():
    matrix, w = torch.eye(6).to_sparse(), leaf(6, 6)
    with balanced():
        loss = torch.sparse.mm(matrix, w).sum()
    matrix.mul_(2)
    with pytest.raises(gb.BridgeError, match="changed in place"):
        loss.backward()


class Tagged(torch.Tensor):
    pass


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        square = x * x
        ctx.save_for_backward(x, square)
        return square * x

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 * ctx.saved_tensors[1] + ctx.saved_tensors[0] ** 2)


@torch.library.custom_op("gradbridge_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


def jagged(w):
    nested = torch.nested.nested_tensor_from_jagged(w + 1, torch.tensor([0, 2, 6]))
    return nested.sin().cos().values()


def with_inference_tensor(w):
    with torch.inference_mode():
        offset = torch.ones(6) + 1
    return (w + offset).sin()


OTHERS = {
    "subclass": lambda w: (w.as_subclass(Tagged) + 1).sin().exp().as_subclass(torch.Tensor),
    "jagged": jagged,
    "inference tensor": with_inference_tensor,
    "custom function": lambda w: Cube.apply((w + 1).sin()).cos(),
    "custom op under autocast": bf16()(lambda w: w * gram(w.detach()).sin()),
    "bilinear under autocast": bf16()(lambda w: nn.functional.bilinear(w, w, w[None])),
    "a grid under autocast": bf16()(
        lambda w: nn.functional.affine_grid(w.flatten()[:6].view(1, 2, 3), (1, 1, 4, 4), False)
    ),
    "random activation": lambda w: nn.functional.rrelu(w + 1, training=True).sin(),
    "renormalised embedding": lambda w: (
        (w + 1).sin()[:2] * nn.functional.embedding(torch.tensor([1, 4]), w, max_norm=0.5)
    ),
    "tensor hook": lambda w: (h := w.exp(), h.register_hook(torch.neg))[0].sin(),
}


@pytest.mark.parametrize("forward", OTHERS.values(), ids=OTHERS)
def test_other_tensors_and_ops(forward):
    check(forward)


def test_meta_tensors():
    w = torch.empty(6, 6, device="meta", requires_grad=True)
    with balanced():
        loss = w.half().sin().exp().sum()
    assert grads(loss, [w])[0].shape == (6, 6)


def test_retain_graph_with_several_losses():
    def run(strategy):
        model, x = transformer()
        with strategy(), bf16():
            middle = model[0](x)
            first, second = score(middle), score(model[1:](middle))
        early = list(model[0].parameters())
        return (
            grads(second, early, retain_graph=True),
            grads(first, early, retain_graph=True),
            grads(first + second, model.parameters()),
        )

    assert_like_plain(run)


@pytest.mark.parametrize("first_inside", [False, True])
def test_double_backward(first_inside):
    def run(strategy):
        layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.Tanh()
        model, x = nn.Sequential(*layers), leaf(4, 8)

        def penalty(loss):
            return grads(loss, [x], create_graph=True)[0].square().sum()

        with strategy():
            with bf16():
                loss = score(model(x))
            total = penalty(loss) if first_inside else None
        return grads(penalty(loss) if total is None else total, model.parameters())

    assert_like_plain(run)


def test_batched_backward():
    def run(strategy):
        x = leaf(5)
        with strategy():
            y = x.exp().sin()
        return grads(y, [x], grad_outputs=torch.eye(5), is_grads_batched=True)

    assert_like_plain(run)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_reverse_over_forward_mode():
    def tangent(w):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(w + 1, torch.ones_like(w))
            return forward_ad.unpack_dual((dual.sin() * w).exp()).tangent

    check(tangent)


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}
if "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters:
    CHECKPOINTS["selective"]["respect_saved_tensors_hooks"] = False  # newer torch wants a choice


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("nesting", ["around", "around backward too", "within"])
def test_torch_checkpoint(options, nesting):
    def run(strategy):
        model, x = transformer(dropout=0.1)
        outer, inner = (plain, strategy) if nesting == "within" else (strategy, plain)

        def middle(h):
            with inner():
                return model[1](h)

        with outer():
            with bf16():
                loss = score(model[2](checkpoint(middle, model[0](x), **options)))
            if nesting == "around backward too":
                loss.backward()
        if nesting != "around backward too":
            loss.backward()
        return [each.grad for each in model.parameters()]

    assert_like_plain(run)


@pytest.mark.parametrize("ours_outside", [False, True])
def test_other_saved_tensor_hooks_stay_in_charge(ours_outside):
    packed, w = [], leaf(4)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t)
    outer, inner = (balanced(), hooks) if ours_outside else (hooks, balanced())
    with outer, inner:
        loss = w.exp().sum()
    assert len(packed) == 1
    assert_same_bits(grads(loss, [w]), (w.exp(),))


def wave(x):
    return (x + 1).sin().exp().sum()


class TestTorchFunc:
    def test_vmap_in_the_block(self):
        check(lambda w: torch.func.vmap(wave)(w.tanh()).sin())

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
    def test_jvp_in_the_block(self):
        check(lambda w: torch.func.jvp(wave, (w.tanh(),), (w,))[1])

    def test_functionalize_in_the_block(self):
        check(lambda w: torch.func.functionalize(in_place_on_views)(w))

    def test_functional_call_in_the_block(self):
        layer = nn.Linear(6, 6, bias=False)
        check(bf16()(lambda w: torch.func.functional_call(layer, {"weight": w.tanh()}, w).sin()))

    @pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacrev])
    def test_the_block_in_a_transform(self, transform):
        def forward(strategy, x):
            with strategy():
                return wave(x)

        assert_like_plain(lambda s: transform(functools.partial(forward, s))(torch.randn(3, 4)))

    def test_grad_in_the_block_raises(self):
        with balanced(), pytest.raises(RuntimeError, match="saved tensor hooks"):
            torch.func.grad(wave)(torch.ones(3))

    def test_grad_in_the_block_works_under_none(self):
        def forward(w):
            h = w.tanh()
            with gb.checkpointing("none"):
                slope = torch.func.grad(wave)(h)
            return slope.sin()

        check(forward)


class TestTorchCompile:
    @pytest.fixture(autouse=True)
    def fresh(self):
        torch.compiler.reset()
        yield
        torch.compiler.reset()

    def test_a_compiled_part_is_compiled_once_and_the_rest_is_replayed(self):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        part = torch.compile(wave, backend=backend, fullgraph=True)
        w = leaf(6, 6)

        def forward(w):
            return part(w) * w.tanh().sigmoid().sum()

        with balanced():
            forward(w)
        assert len(graphs) == 1
        check(forward)
        assert len(graphs) == 1

    @pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")
    def test_a_compiled_edit_and_a_graph_break(self):
        @torch.compile(backend="aot_eager")
        def part(h):
            h.mul_(2)
            torch._dynamo.graph_break()
            return h.cos()

        def forward(w):
            h = w + 1
            return part(h) * h.sin()

        check(forward)

    def test_the_block_in_a_compiled_function_is_a_graph_break(self):
        def forward(w):
            with gb.checkpointing("balanced"):
                return wave(w)

        w = leaf(6, 6)
        compiled = torch.compile(forward, backend="aot_eager")
        assert_same_bits(grads(compiled(w), [w]), grads(wave(w), [w]))
        torch.compiler.reset()
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(forward, backend="aot_eager", fullgraph=True)(w)

    @pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")
    def test_a_higher_order_operator(self):
        check(lambda w: torch.cond(w.sum() > 0, torch.sin, torch.cos, (w + 1,)).exp())


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(8, 8), ()], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_cpu_scalar_beside_a_tensor_on_another_device(device, shape, dtype):
    def run(strategy):
        w, scale = torch.randn(shape, device=device, requires_grad=True), leaf()
        with strategy():
            loss = (w * (scale + 1)).to(dtype).sin().sum()
        return grads(loss, [w])

    assert_like_plain(run)


def test_a_mask_that_shares_a_buffer_with_other_bytes():
    def run(strategy):
        w, packed = leaf(4096), torch.randint(2, (2, 4096), dtype=torch.uint8)
        packed[1] += 7
        with strategy():
            loss = (w * packed[0].view(torch.bool) * packed[1]).sum()
        return grads(loss, [w])

    assert_like_plain(run)
