"""Random torch programs, with views and in-place ops, against plain torch."""

import os

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from replay_checks import assert_same_bits, balanced, bf16, grads, held, plain
from torch import nn

import gradbridge as gb

EFFORT = 5 if os.environ.get("GRADBRIDGE_ALL_CASES") else 1  # multiplies the numbers of programs
F = nn.functional
N = 4  # every value is N x N, so that any op can read any of them


def without_grad(op):
    return torch.no_grad()(op)


def set_rows(a, b):
    a[1:3] = b[:2].clone()
    return a


PURE = {
    "add": torch.add,
    "mul": torch.mul,
    "matmul": lambda a, b: a @ b.to(a.dtype) / N,
    "where": lambda a, b: torch.where(a > b, a, b),
    "cat": lambda a, b: torch.cat([a, b], 1)[:, 2 : 2 + N],
    "shift": lambda a, _: a + 1,
    "sin": lambda a, _: a.sin(),
    "tanh": lambda a, _: a.tanh(),
    "gelu": lambda a, _: F.gelu(a),
    "softmax": lambda a, _: a.softmax(0),
    "norm": lambda a, b: F.layer_norm(a, (N,), b[0].to(a.dtype)),
    "dropout": lambda a, _: F.dropout(a, 0.3),
    "centre": lambda a, b: a - b.mean(0),
    "narrow": lambda a, _: a.bfloat16(),
    "widen": lambda a, _: a.double(),
    "clone": lambda a, _: a.clone(),
    "constant": without_grad(torch.mul),
}
VIEWS = {
    "transpose": lambda a, _: a.T,
    "expand": lambda a, _: a[1].expand(N, N),
    "blocks": lambda a, _: a.reshape(2, 2, N).transpose(0, 1).reshape(N, N),
    "detach": lambda a, _: a.detach(),
}
EDITS = {
    "add_": lambda a, b: a.add_(b),
    "mul_": lambda a, b: a.mul_(b),
    "relu_": lambda a, _: a.relu_(),
    "sigmoid_": lambda a, _: a.sigmoid_(),
    "scale a slice": lambda a, _: (a[::2, 1:].mul_(2), a)[1],
    "set rows": set_rows,
    "t_": lambda a, _: a.t_(),
    "scale without grad": without_grad(lambda a, _: a.mul_(0.5)),
    "foreach": without_grad(lambda a, _: (torch._foreach_add_([a], 1), a)[1]),
}
OPS = PURE | VIEWS | EDITS
# How many values back each operand lies. Small numbers make chains, and large ones diamonds.
back = st.integers(0, 2) | st.integers(0, 12)
programs = st.lists(st.tuples(st.sampled_from(list(OPS)), back, back), min_size=3, max_size=25)
results = st.lists(back, min_size=1, max_size=4)


def inputs():
    torch.manual_seed(0)
    return [torch.randn(N, N), torch.randn(N, N).requires_grad_(), nn.Parameter(torch.randn(N, N))]


def run(program, outputs, values, autocast):
    """The loss, and every value. Steps that torch refuses, like editing a leaf, are left out."""
    values = [*values, values[1] @ values[2], values[2] + 1]
    with bf16(autocast):
        for name, first, second in program:
            a, b = (values[~(each % len(values))] for each in (first, second))
            try:
                values.append(OPS[name](a, b))
            except RuntimeError as error:
                assert not isinstance(error, gb.BridgeError)
    chosen = [values[~(each % len(values))] for each in outputs]
    return sum(each.float().sin().sum() for each in chosen) + values[1].sum() + values[
        2
    ].sum(), values


def reference(program, outputs, autocast):
    """The gradients at the original values: every saved tensor is copied, so no edit matters."""

    def copy(tensor):
        storage = tensor.untyped_storage().clone()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storage, *geometry)

    leaves = inputs()
    with torch.autograd.graph.saved_tensors_hooks(copy, lambda tensor: tensor):
        loss, _ = run(program, outputs, leaves, autocast)
    return grads(loss, leaves[1:])


@settings(max_examples=80 * EFFORT)
@example([("expand", 0, 0), ("add_", 1, 0)], [0], False, False)  # it reads what it has written
@given(programs, results, st.booleans(), st.booleans())
def test_whatever_plain_torch_allows_has_the_same_bits(program, outputs, autocast, retain):
    def attempt(strategy):
        leaves = inputs()
        with strategy():
            loss, values = run(program, outputs, leaves, autocast)
        try:
            if retain:
                grads(loss, leaves[2:], retain_graph=True)
            return values, grads(loss, leaves[1:])
        except RuntimeError as error:
            assert "inplace operation" in str(error) or "changed in place" in str(error)
            return values, None

    (values, expected), (our_values, ours) = attempt(plain), attempt(balanced)
    assert_same_bits(our_values, values)
    if expected is not None:
        assert_same_bits(ours, expected)
    elif ours is not None:  # a replay does not mind an edit to its result
        assert_same_bits(ours, reference(program, outputs, autocast))


@settings(max_examples=30 * EFFORT)
@given(programs, results, st.booleans(), back)
def test_an_edit_after_the_block_is_harmless_or_raises(program, outputs, autocast, edited):
    leaves = inputs()
    with balanced():
        loss, values = run(program, outputs, leaves, autocast)
    values[edited % len(values)].detach()[0, 0] += 1
    try:
        ours = grads(loss, leaves[1:])
    except gb.BridgeError as error:
        assert "changed in place" in str(error)
    else:
        assert_same_bits(ours, reference(program, outputs, autocast))


@settings(max_examples=20 * EFFORT)
@given(programs, results, st.booleans())
def test_it_never_holds_more_than_plain_torch(program, outputs, autocast):
    program = [step for step in program if step[0] not in EDITS]

    def bytes_held(strategy):
        leaves = inputs()
        graph = []  # a parent counts as free while any branch holds it, so none may be dropped

        def forward():
            loss, values = run(program, outputs, leaves, autocast)
            graph.extend(each.grad_fn for each in values)
            return loss

        return held(strategy, forward)

    assert bytes_held(balanced) <= bytes_held(plain)
