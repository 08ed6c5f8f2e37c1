"""What is particular to Warp: annotations, the traps of its tape, and Warp as a host."""

from __future__ import annotations

import threading

import jax
import numpy as np
import pytest
import torch
import warp as wp
import warp_kernels as kernels
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from warp import copy as imported_copy
from warp_kernels import launched

import gradbridge as gb
from gradbridge.adapters._warp import memory

pytestmark = pytest.mark.simulators
X = np.array([0.5, -1.0, 2.0], "float32")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with wp.ScopedDevice("cpu"):
        yield


def leaf(values=X):
    return torch.tensor(values, requires_grad=True)


def gradient(fn, *others):
    x = leaf()
    return torch.autograd.grad((fn(x, *others) * 3).sum(), x)[0]


def agree(fn, reference, *others):
    wrapped = gb.wrap(fn, "warp")
    with torch.no_grad():
        torch.testing.assert_close(wrapped(leaf(), *others), reference(leaf(), *others))
    for _ in range(2):
        torch.testing.assert_close(gradient(wrapped, *others), gradient(reference, *others))


def three_sines(x):
    return x.sin().sin().sin()


@pytest.mark.parametrize("switched_off", range(3))
def test_requires_grad_that_is_turned_off_after_a_use_raises(switched_off):
    def twice(x):
        arrays = [x, middle := launched(kernels.sine, x), launched(kernels.sine, middle)]
        arrays[switched_off].requires_grad = False
        return arrays[-1]

    with pytest.raises(gb.BridgeError, match="turned off requires_grad"):
        gradient(gb.wrap(twice, "warp"))


# Annotations


def turn(points: wp.array(dtype=wp.vec3), *, matrix: wp.array[wp.mat33]):
    moved, outer = wp.empty(len(points), wp.vec3), wp.empty(len(points), wp.mat33)
    wp.launch(kernels.turned, len(points), [points, matrix], [moved, outer])
    return moved, outer


def turn_in_torch(points, *, matrix):
    flat = points + torch.tensor([0, 0, 1])
    return flat @ matrix.T.to(flat.dtype), points[:, :, None] * points[:, None]


@pytest.mark.parametrize("mapped", [False, True])
def test_vectors_and_matrices_arrive_as_annotated_and_return_with_their_axes(mapped):
    points = torch.randn(*[2] * mapped, 3, 4).transpose(-1, -2).requires_grad_()
    matrix, results = torch.randn(3, 3, dtype=torch.float64, requires_grad=True), []
    for fn in gb.wrap(turn, "warp"), turn_in_torch:
        moved, outer = (torch.vmap(fn) if mapped else fn)(points, matrix=matrix)
        loss = moved.sin().sum() + outer.cos().sum()
        results.append([moved, outer, *torch.autograd.grad(loss, [points, matrix])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_annotation_that_does_not_fit_raises():
    with pytest.raises(gb.BridgeError, match=r"argument points.*\(N, 3\).*\(3, 4\)"):
        gb.wrap(turn, "warp")(torch.ones(3, 4), matrix=torch.eye(3))


def test_indices_are_narrowed_and_numbers_pass():
    def pick(x, index: wp.array[int], scale: float):
        return launched(kernels.gathered, x, index, scale)

    agree(pick, lambda x, index, scale: scale * x[index], torch.tensor([2, 2, 0]), 1.5)
    with pytest.raises(gb.BridgeError, match="cannot carry"):
        gb.wrap(pick, "warp")(leaf(), leaf(), 1.0)


# Arrays without requires_grad, and writes that no tape of Warp's records


def without_any(x):
    return launched(kernels.sine, launched(kernels.sine, launched(kernels.sine, x)))


def through_copies(x):
    first, second = wp.zeros(3), wp.zeros(5)
    wp.copy(first, launched(kernels.sine, x))
    second[1:4].assign(launched(kernels.sine, first)[:3])
    return wp.clone(launched(kernels.sine, second[1:4]))


def through_older_views(x):
    rows = wp.zeros((3, 3))
    written, read = [rows[t] for t in range(3)], [rows[t] for t in range(3)]
    for t in range(3):
        wp.launch(kernels.sine, 3, [read[t - 1] if t else x, written[t]])
    return read[2]


def through_one_struct(x):
    state = kernels.State()
    for _ in range(3):
        state.before, state.after = x, (x := wp.zeros(3))
        wp.launch(kernels.advance, 3, [state])
    return x


def through_one_list(x):
    arguments = [None, x]
    for _ in range(3):
        arguments[:] = arguments[1], wp.zeros(3)
        wp.launch(kernels.sine, 3, arguments)
    return arguments[1]


def through_copies_of_older_views(x):
    rows, plain = wp.zeros((2, 3)), wp.zeros(3)
    first, second = rows[0], rows[1]
    wp.launch(kernels.sine, 3, [x, rows[0]])
    wp.copy(plain, first)
    wp.launch(kernels.sine, 3, [plain, rows[1]])
    return launched(kernels.sine, wp.clone(second))


def through_an_imported_name(x):
    imported_copy(plain := wp.zeros(3), without_any(x))
    return plain


def through_local_structs(x):
    for _ in range(3):
        wp.launch(kernels.advance_packed, 3, [x, x := wp.zeros(3)])
    return x


def states_of(before, after):
    state = kernels.State()
    state.before, state.after = before, after
    return wp.array([state], dtype=kernels.State)


def through_an_array_of_structs(x, requires_grad=True):
    states = states_of(hidden := wp.zeros(3, requires_grad=requires_grad), hidden)
    wp.launch(kernels.sine, 3, [launched(kernels.sine, x), hidden])
    return launched(kernels.sine_of_first, states, like=x)


def through_particles(x):
    wp.launch(kernels.to_particles, 3, [without_any(x), particles := wp.zeros(3, kernels.Particle)])
    return launched(kernels.heights, particles)


BUFFERS = [wp.zeros(3, device="cpu") for _ in range(3)]


def through_lasting_buffers(x):
    for buffer in BUFFERS:
        wp.launch(kernels.sine, 3, [x, x := buffer])
    return x


@pytest.mark.parametrize(
    "fn",
    [
        without_any,
        through_copies,
        through_older_views,
        through_copies_of_older_views,
        through_one_struct,
        through_one_list,
        through_particles,
        through_an_imported_name,
        through_local_structs,
        through_an_array_of_structs,
        through_lasting_buffers,
    ],
)
def test_arrays_without_requires_grad_get_the_right_gradient(fn):
    agree(fn, three_sines)
    found = jax.jit(jax.grad(lambda x: 3 * gb.wrap(fn, "warp")(x).sum()))(X)
    np.testing.assert_allclose(found, gradient(three_sines), rtol=1e-5)


@pytest.mark.parametrize("reset", ["zero_", "fill_", "assign"])
def test_a_sum_may_be_added_to_and_started_again(reset):
    total = wp.zeros(1)

    def fn(x):
        wp.launch(kernels.add_squares, 3, [x, total])
        getattr(total, reset)(*{"zero_": [], "fill_": [0.0], "assign": [[0.0]]}[reset])
        wp.launch(kernels.add_squares, 3, [x, total])
        wp.launch(kernels.add_squares, 3, [launched(kernels.sine, x), total])
        return total

    agree(fn, lambda x: (x * x + x.sin() ** 2).sum()[None])


def test_a_fill_through_an_older_view_ends_the_gradient():
    def fn(x):
        first = (out := wp.zeros(3))[:1]
        wp.launch(kernels.sine, 3, [x, out])
        first.zero_()
        return out

    agree(fn, lambda x: x.sin() * torch.tensor([0, 1, 1]))


STEPS = {  # each in Warp, and the new value of `c` in torch
    "sine": (lambda a, b, c: wp.launch(kernels.sine, 3, [a, c]), lambda a, b, c: a.sin()),
    "product": (lambda a, b, c: wp.launch(kernels.product, 3, [a, b, c]), lambda a, b, c: a * b),
    "copy": (lambda a, b, c: c.assign(wp.clone(a)), lambda a, b, c: a),
    "fill": (lambda a, b, c: c[:1].fill_(0.5), lambda a, b, c: c.index_fill(0, FIRST, 0.5)),
    "add": (
        lambda a, b, c: wp.launch(kernels.add_squares, 3, [a, c]),
        lambda a, b, c: c.index_add(0, FIRST, (a * a).sum()[None]),
    ),
}
FIRST, PLACES = torch.tensor([0]), st.integers(0, 6)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), PLACES, PLACES, PLACES), max_size=6),
    st.booleans(),
    st.booleans(),
)
def test_any_program_gets_the_right_gradient_or_raises(program, requires_grad, is_lasting):
    def buffers():
        rows = wp.ones((3, 3), requires_grad=requires_grad)
        return [rows[0], rows[1], rows[2], wp.ones(3), wp.ones(3, requires_grad=True)]

    def in_warp(x):
        arrays = [x, wp.clone(x), *(lasting if is_lasting else buffers())]
        for name, *places in program:
            STEPS[name][0](*(arrays[i] for i in places))
        return [arrays[0], *(arrays[places[-1]] for _, *places in program)]

    def in_torch(x):
        arrays = [x, x, *[torch.ones(3)] * 5]
        for name, *places in program:
            arrays[places[-1]] = STEPS[name][1](*(arrays[i] for i in places))
        return [arrays[0], *(arrays[places[-1]] for _, *places in program)]

    lasting, x = buffers(), leaf()
    found, expected = (
        sum(weight * each.sum() for weight, each in enumerate(fn(x), 1)) + 0 * x.sum()
        for fn in (gb.wrap(in_warp, "warp"), in_torch)
    )
    try:
        grads = [torch.autograd.grad(found, x, retain_graph=True) for _ in range(2)]
    except gb.BridgeError:
        reject()
    torch.testing.assert_close(grads, [torch.autograd.grad(expected, x)] * 2, rtol=1e-4, atol=1e-4)


def output_of(kernel, position, count, *others):
    def fn(x):
        outputs = [wp.zeros(1) for _ in range(count)]
        wp.launch(kernel, 1, [x, *others], outputs)
        return outputs[position]

    return fn


def test_loops_that_warp_differentiates_are_not_refused():
    agree(output_of(kernels.scaled_sum, 0, 2, 3), lambda x: 2 * (x * x).mean()[None])
    agree(output_of(kernels.loops, 0, 4), lambda x: x.prod()[None])
    agree(output_of(kernels.loops, 1, 4), lambda x: x.sum().sin()[None])
    agree(output_of(kernels.reversed_steps, 0, 6, 3), lambda x: x[:1] + 4 * x[0] ** 2 + 5 * x @ x)


def test_a_vector_may_be_built_component_by_component():
    built = output_of(kernels.assigned_components, 0, 5)
    agree(built, lambda x: (x[:1] + x[1]) ** 2 + x[1:] @ x[1:])


def test_a_copy_of_structs_adds_to_the_gradient_of_its_source():
    def fn(x):
        wp.launch(kernels.to_particles, 3, [x, particles := wp.zeros(3, kernels.Particle)])
        both = [launched(kernels.heights, each) for each in (wp.clone(particles), particles)]
        return launched(kernels.product, *both)

    agree(fn, torch.square)


def test_a_copy_within_one_array_moves_the_gradient():
    def fn(x):
        wp.copy(x, x, 0, 1, 2)
        return launched(kernels.sine, x)

    agree(fn, lambda x: x[[1, 2, 2]].sin())


def test_a_cotangent_is_lent_and_left_unchanged(monkeypatch):
    seen, assign, cotangent = [], memory.assign, torch.ones(3)
    monkeypatch.setattr(memory, "assign", lambda a, b: seen.append(b.ptr) or assign(a, b))
    (grad,) = torch.autograd.grad(gb.wrap(without_any, "warp")(x := leaf()), x, cotangent)
    torch.testing.assert_close(3 * grad, gradient(three_sines))
    assert seen == [cotangent.data_ptr()]
    assert cotangent.tolist() == [1, 1, 1]


def test_a_mesh_passes_the_gradient_of_its_points():
    def height(points: wp.array[wp.vec3]):
        mesh, out = wp.Mesh(points, wp.array([0, 1, 2], dtype=int)), wp.zeros(1)
        wp.launch(kernels.corner_heights, 1, [mesh.id, out])
        return launched(kernels.plus, out, out)

    gb.wrap(height, "warp")(points := leaf(np.eye(3, dtype="float32"))).backward()
    assert points.grad[:, 2].tolist() == [0, 2, 0]


def test_a_mesh_that_is_older_than_its_gradient():
    mesh = wp.Mesh(wp.array(np.eye(3), dtype=wp.vec3), wp.array([0, 1, 2], dtype=int))

    @gb.wrap("warp")
    def heights(points: wp.array[wp.vec3]):
        mesh.points.assign(points)
        outputs = [wp.zeros(1) for _ in range(3)]
        wp.launch(kernels.mesh_heights, 1, [wp.array([mesh.id], dtype=wp.uint64)], outputs)
        return outputs

    total, squared, evaluated = heights(points := leaf(np.eye(3, dtype="float32")))
    total.backward(retain_graph=True)
    assert points.grad[:, 2].tolist() == [1, 1, 0]
    with pytest.raises(gb.BridgeError, match="needs a value from a dynamic loop"):
        squared.backward(retain_graph=True)
    with pytest.raises(gb.BridgeError, match="gives the mesh no gradient"):
        evaluated.backward(retain_graph=True)
    mesh.points.zero_()
    with pytest.raises(gb.BridgeError, match="read as the mesh has been overwritten"):
        total.backward()


def test_a_mesh_may_get_new_points_before_backward():
    mesh = wp.Mesh(wp.array(np.eye(3), dtype=wp.vec3), wp.array([0, 1, 2], dtype=int))

    @gb.wrap("warp")
    def height(points: wp.array[wp.vec3]):
        mesh.points = points
        wp.launch(kernels.corner_heights, 1, [mesh.id, out := wp.zeros(1)])
        return out

    first, second = (leaf(np.eye(3, dtype="float32")) for _ in range(2))
    loss, last = height(first) + 2 * height(second), mesh.points
    loss.backward()
    assert (first.grad[1, 2], second.grad[1, 2]) == (1, 2) and mesh.points is last


def test_a_numpy_argument_of_a_kernel_may_be_edited():
    def fn(x):
        out = launched(kernels.product, x, weights := X.copy())
        weights[:] = 0
        return out

    agree(fn, lambda x: x * torch.tensor(X))


def test_a_detached_copy_and_a_custom_adjoint_are_honoured():
    agree(
        lambda x: launched(kernels.product, x, wp.clone(x, requires_grad=False)),
        lambda x: x * x.detach(),
    )

    def doubled(x):
        out = wp.array(2 * x.numpy(), requires_grad=True)
        if tape := wp._src.context.runtime.tape:
            tape.record_func(lambda: x.grad.assign(2 * out.grad.numpy()), [x, out])
        return out

    agree(doubled, lambda x: 2 * x)


def test_a_closed_over_parameter_gets_its_gradient():
    weights = wp.array(X + 1, requires_grad=True)
    gradient(gb.wrap(lambda x: launched(kernels.product, x, weights), "warp"))
    np.testing.assert_allclose(weights.grad.numpy(), 3 * X)
    gradient(gb.wrap(lambda x: launched(kernels.product, x, wp.clone(weights)), "warp"))
    np.testing.assert_allclose(weights.grad.numpy(), 6 * X)


def test_a_write_to_an_argument_stays_in_the_guest():
    for x in torch.tensor(X), jax.numpy.array(X), wp.array(X):
        gb.wrap(lambda x: wp.launch(kernels.square_in_place, 3, [x]) or x, "warp")(x)
        np.testing.assert_array_equal(gb.convert(x, "numpy"), X)


# What cannot be differentiated


def ping_pong(x):
    old, new = wp.clone(x), wp.zeros(3)
    for _ in range(3):
        wp.launch(kernels.sine, 3, [old, new])
        old, new = new, old
    return old


def in_place(x):
    wp.launch(kernels.square_in_place, 3, [x])
    return x


def rows_in_place(x):
    rows = wp.zeros((2, 3))
    rows[0].assign(x)
    wp.launch(kernels.advance_row, 3, [rows, 0])
    return rows


def edited_through_numpy(x):
    out = launched(kernels.product, x, weights := wp.ones(3))
    weights.numpy()[:] = 0
    return out


def computed_through_numpy(x):
    out = wp.empty_like(x)
    out.numpy()[:] = x.numpy() ** 2
    return out


def from_an_address(x):
    return launched(kernels.product, x, wp.array(ptr=x.ptr, dtype=float, shape=3))


def with_both_addresses(x):
    """What `wp.from_torch(wp.to_torch(x))` makes."""
    return wp.array(ptr=x.ptr, dtype=float, shape=3, grad=x.grad)


def indexed(x):
    return launched(kernels.sine, x[wp.array([2, 0, 0], dtype=int)].contiguous())


def in_place_by_an_alias(x):
    wp.launch(kernels.either_in_place, 3, [x, wp.zeros(3), True])
    return x


def into_an_array_of_structs(x):
    wp.launch(kernels.advance_first, 3, [states_of(x, out := wp.zeros_like(x))])
    return out


def summed(x):
    wp.utils.array_sum(launched(kernels.sine, x), out=(out := wp.zeros(1)))
    return out


@pytest.mark.parametrize(
    ("fn", "complaint"),
    [
        (ping_pong, "sine read as x has been overwritten"),
        (in_place, "square_in_place reads x and writes x"),
        (rows_in_place, "reads rows and writes rows"),
        (lambda x: wp.launch(kernels.sine, 3, [x, x]) or x, "reads x and writes out"),
        (in_place_by_an_alias, "either_in_place reads x and writes x"),
        (lambda x: wp.launch(kernels.advance_packed, 3, [x, x]) or x, "reads before and writes"),
        (into_an_array_of_structs, "to states.after, where that gradient would be lost"),
        (lambda x: through_an_array_of_structs(x, False), "through an array of structs"),
        (output_of(kernels.components, 0, 1, wp.ones(1, wp.vec2, "cpu")), r"`sums\[0\] \* sums"),
        (edited_through_numpy, "overwritten"),
        (summed, "array_sum has no adjoint"),
        (lambda x: wp.array(x.numpy() ** 2), "no recorded launch"),
        (computed_through_numpy, "no recorded launch"),
        (lambda x: launched(kernels.sine, wp.array(x, dtype=float)), "unlike wp.clone"),
        (from_an_address, "from the address of another"),
        (with_both_addresses, "from the address of another"),
        (lambda x: wp.clone(with_both_addresses(x)), "from the address of another"),
        (output_of(kernels.reversed_steps, 1, 6, 3), r"`total \* total` needs the value of a"),
        (output_of(kernels.reversed_steps, 2, 6, 3), r"`wp.exp\(x\[1\]\)` needs the value of a"),
        (output_of(kernels.reversed_steps, 3, 6, 3), r"randf\(state\)` needs a value"),
        (output_of(kernels.reversed_steps, 4, 6, 3), "left by `break`"),
        (output_of(kernels.reversed_steps, 5, 6, 3), "left by `return`"),
        (output_of(kernels.assigned_components, 1, 5), r"length\(pair\)` needs the value of a"),
        (output_of(kernels.assigned_components, 2, 5), "`pair.y` is assigned while it has a"),
        (output_of(kernels.assigned_components, 3, 5), "`other.x` is assigned while it has a"),
        (output_of(kernels.assigned_components, 4, 5), r"`range\(count\)` needs a value"),
        (indexed, "indexed array"),
        (output_of(kernels.scaled_sum, 1, 2, 3), r"`total \* total` needs a value from a dynamic"),
        (output_of(kernels.loops, 2, 4), "gradient of dynamic in the kernel loops"),
        (output_of(kernels.loops, 3, 4), r"`x\[i\]` needs"),
        (lambda x: launched(kernels.appended, x, wp.zeros(1, int)), r"`out\[slot\]` needs"),
    ],
)
def test_a_lost_value_or_gradient_raises(fn, complaint):
    with pytest.raises(gb.BridgeError, match=complaint):
        gradient(gb.wrap(fn, "warp"))


def test_a_write_through_numpy_to_an_array_with_a_gradient_raises():
    def fn(x):
        (out := launched(kernels.sine, x)).numpy()[0] = 3
        return out

    with pytest.raises(ValueError, match="the tape would miss the write"):
        gradient(gb.wrap(fn, "warp"))


def test_buffers_that_a_second_call_has_reused_raise():
    fn = gb.wrap(through_lasting_buffers, "warp")
    with pytest.raises(gb.BridgeError, match="overwritten"):
        (fn(x := leaf()) + fn(2 * x)).sum().backward()


def test_a_gradient_through_a_buffer_from_an_earlier_call_raises():
    cache = wp.zeros(3)
    store = gb.wrap(lambda x: wp.launch(kernels.sine, 3, [x, cache]) or x, "warp")
    use = gb.wrap(lambda x: launched(kernels.product, x, cache), "warp")
    with pytest.raises(gb.BridgeError, match="an earlier call"):
        use(store(leaf())).sum().backward()
    store(x := leaf())  # whose result is dropped
    with pytest.raises(gb.BridgeError, match="an earlier call"):
        use(x).sum().backward()
    reset = gb.wrap(lambda x: cache.fill_(2.0) or launched(kernels.product, x, cache), "warp")
    assert gradient(reset).tolist() == [6, 6, 6]


def test_warp_is_left_as_it_was_even_by_a_failed_call():
    def fails(x):
        wp.launch(kernels.sine, 3, [x, BUFFERS[0]])
        raise KeyError

    with pytest.raises(KeyError):
        gb.wrap(fails, "warp")(leaf())
    assert not wp.config.enable_array_function_overrides
    members = [
        getattr(each, "fget", each) for each in (*vars(wp.array).values(), wp.copy, wp.clone)
    ]
    files = [each.__code__.co_filename for each in members if hasattr(each, "__code__")]
    assert all(each.startswith(wp.__path__[0]) for each in files)


def test_threads_do_not_share_a_tape():
    fn, found = gb.wrap(without_any, "warp"), []
    work = lambda: found.extend(gradient(fn) for _ in range(20))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(3)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    torch.testing.assert_close(torch.stack(found), gradient(three_sines).expand(60, 3))


# As a host


@pytest.mark.parametrize("guest", ["torch", "jax", "numpy", "warp", "nested"])
def test_a_function_inside_a_tape(guest):
    inner = gb.wrap(lambda x: launched(kernels.sine, x, requires_grad=True), "warp")
    sine = {"torch": torch.sin, "jax": jax.numpy.sin, "numpy": np.sin, "warp": inner}.get(
        guest, inner
    )
    wrapped = gb.wrap(sine, "torch" if guest == "nested" else guest)
    x = wp.array(X, requires_grad=True)
    with wp.Tape() as tape:
        hidden = wrapped(launched(kernels.sine, x, requires_grad=True))
        out = launched(kernels.sine, hidden, requires_grad=True)
    for count in (1, 2):
        tape.backward(grads={out: wp.full(3, 3.0)})
        np.testing.assert_allclose(x.grad.numpy(), count * gradient(three_sines), rtol=1e-5)


def test_a_plain_call_inside_a_tape_raises_only_if_the_tape_would_lose_a_gradient():
    x, lasting, weights = torch.tensor(X), *(wp.array(X, requires_grad=True) for _ in range(2))
    into_lasting = gb.wrap(
        lambda x: wp.launch(kernels.add_squares, 3, [x, lasting]) or lasting, "warp"
    )
    with wp.Tape() as tape:
        fresh = lambda x: launched(kernels.plus, x, wp.ones(3, requires_grad=True))  # noqa: E731
        torch.testing.assert_close(gb.wrap(fresh, "warp")(x), x + 1)
        assert into_lasting(x)[0] == 5.75
        assert not tape.launches
        with pytest.raises(gb.BridgeError, match="closes over"):
            gb.wrap(lambda x: launched(kernels.product, x, weights), "warp")(x)
        wp.launch(kernels.sine, 3, [weights, lasting])
        with pytest.raises(gb.BridgeError, match="closes over"):
            into_lasting(x)


def test_a_torch_network_inside_a_tape():
    network, values = torch.nn.Linear(3, 3), np.stack([X, 2 * X])
    apply = gb.wrap(lambda p, x: torch.func.functional_call(network, p, x), "torch")
    params = gb.convert({k: x.detach() for k, x in network.named_parameters()}, "warp")
    points = wp.array(values, dtype=wp.vec3, requires_grad=True)
    params["weight"].requires_grad = True
    with wp.Tape() as tape:
        out = apply(params, points).view(wp.vec3)
    tape.backward(grads={out: wp.ones(2, wp.vec3)})
    network(x := leaf(values)).sum().backward()
    np.testing.assert_allclose(points.grad.numpy(), x.grad, rtol=1e-5)
    np.testing.assert_allclose(params["weight"].grad.numpy(), network.weight.grad, rtol=1e-5)


def test_an_array_with_requires_grad_does_not_leave_without_it():
    x = wp.array(X, requires_grad=True)
    for way in (lambda x: gb.convert(x, "torch"), gb.AutodiffBridge("warp", "torch").into_target):
        with pytest.raises(gb.BridgeError, match="recording"):
            way(x)


# What a GPU runs in place of NumPy


def test_the_kernels_for_a_gpu():
    values = np.arange(40_000, dtype="float32")
    total, wide = wp.array(values), wp.zeros(len(values), wp.float64)
    memory.cast_by_kernel(wide, total)
    memory.accumulate_by_kernel(total[::2], wide[:20_000])
    np.testing.assert_array_equal(total.numpy()[::2], values[::2] + values[:20_000])
    swapped = values[[1, 0, *range(2, len(values))]]
    sums = [memory.Checksum(wp.array(x), by_kernel=True).value for x in (values, values, swapped)]
    assert sums[0] == sums[1] != sums[2]


def test_the_example_fits_its_cloth_with_the_true_gradient(tmp_path):
    import warp_cloth

    hands, sheet = leaf([[3.0, 1.0, 2.0], [2.0, 0.0, 3.0]]), warp_cloth.cloth()
    height = lambda hands: warp_cloth.simulate(hands, *sheet)[-1, :, 2].mean()  # noqa: E731
    height(hands).backward()
    with torch.no_grad():
        slope = (height(hands + 0.01) - height(hands - 0.01)) / 0.02
    torch.testing.assert_close(hands.grad.sum(), slope, rtol=0.02, atol=0)

    first, last, misses = warp_cloth.fit(target := torch.tensor([1.5, 0.8, 1.0]), steps=5)
    assert misses[-1] < misses[0] - 0.3
    warp_cloth.draw(first, last, misses, target, tmp_path / "cloth.png")
    assert (tmp_path / "cloth.png").stat().st_size > 10_000
