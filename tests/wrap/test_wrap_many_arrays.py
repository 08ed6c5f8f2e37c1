"""Many arrays cross by one route, with the results and the guarantees of one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import close

import gradbridge as gb
from gradbridge.adapters._arrays.host_memory import unlocked
from gradbridge.adapters._jax import callback

MANY = 12
double = gb.wrap(jax.jit(lambda tree: [2 * each for each in tree]), "jax")


def test_unusual_arrays_among_ordinary_ones():
    z = torch.tensor([1 + 2j, 3j])
    odd = [
        *(z.conj(), z.conj().imag, torch.ones(0, 2), torch.tensor(3.0), torch.ones(8192)),
        *(torch.arange(6.0).view(2, 3).T, torch.ones(1).expand(3), torch.arange(3).int()),
    ]
    for extra in [], [torch.ones(2).bfloat16(), torch.tensor([1e300], dtype=torch.float64)]:
        given = [torch.full((2,), float(i)) for i in range(MANY)] + odd + extra
        given = [x if x.dtype == torch.int32 else x.detach().requires_grad_() for x in given]
        results = double(given)
        torch.testing.assert_close(results, [2 * each for each in given])
        sum(each.real.sum() for each in results).backward()
        for each in (x for x in given if x.requires_grad):
            torch.testing.assert_close(each.grad, torch.full_like(each, 2))


def test_each_result_and_each_gradient_has_memory_of_its_own():
    given = [torch.ones(2, requires_grad=True) for _ in range(MANY)]
    results = gb.wrap(jax.jit(lambda tree: [*tree, *tree]), "jax")(given)
    sum(results).sum().backward()
    tensors = [*given, *results, *(each.grad for each in given)]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)
    assert {each.untyped_storage().nbytes() for each in tensors} == {8}


def test_a_parameter_among_the_cotangents_is_not_taken_for_a_weight():
    weights = [torch.nn.Parameter(torch.full((2,), 2.0)) for _ in range(MANY)]
    x, seed = torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.full((2,), 5.0))
    y = gb.wrap(jax.jit(lambda tree, x: sum(w * x for w in tree)), "jax")(weights, x)
    (slope,) = torch.autograd.grad(y, x, seed, create_graph=True)
    (y.sum() + slope.sum()).backward()
    assert x.grad.tolist() == [2 * MANY] * 2 and weights[0].grad.tolist() == [6, 6]


def test_weights_may_move_to_shared_memory_before_backward():
    weights = [torch.nn.Parameter(torch.full((64,), 2.0)) for _ in range(MANY)]
    loss = gb.wrap(jax.jit(lambda tree: sum(x @ x for x in tree)), "jax")(weights)
    for each in weights:
        each.share_memory_()
    others = [torch.ones(64) for _ in range(100)]  # which take the freed memory
    loss.backward()
    assert all((each.grad == 4 * others[0]).all() for each in weights)


def test_an_unused_result_with_an_infinite_slope_sends_nothing():
    x = torch.zeros(1, requires_grad=True)
    results = gb.wrap(jax.jit(lambda x: [jnp.sqrt(x), *(i * x for i in range(MANY))]), "jax")(x)
    results[3].sum().backward()
    assert x.grad == 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_on_one_of_many_parameters_before_backward_raises(fused):
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(MANY)]
    loss = gb.wrap(jax.jit(lambda tree: sum(x @ x for x in tree)), "jax")(weights)
    weights[5].grad = torch.ones(2)
    torch.optim.SGD(weights, 0.1, fused=fused).step()
    with pytest.raises(gb.BridgeError, match="changed in place"):
        loss.backward()


def test_many_results_of_a_torch_guest_under_jit_are_fitted_to_their_buffers():
    def results(x):
        return [x.T * i for i in range(MANY)] + [x.argmax(), x.double().sum(), x > 1]

    x = np.arange(6, dtype="float32").reshape(2, 3)
    found = jax.jit(gb.wrap(results, "torch"))(x)
    for each, expected in zip(found, results(torch.tensor(x)), strict=True):
        close(each, expected)


def test_backward_reads_many_arguments_where_they_are_by_then():
    weights = [torch.nn.Parameter(torch.full((2,), 3.0)) for _ in range(MANY)]
    loss = gb.wrap(jax.jit(lambda tree: sum(x @ x for x in tree)), "jax")(weights)
    weights[0].data = weights[0].data.clone()
    loss.backward()
    assert {each.grad[0].item() for each in weights} == {6}


@pytest.mark.parametrize("host", ["numpy", "mlx", "array_api_strict"])
def test_other_hosts_take_the_same_route(host):
    weights = gb.convert([np.full(2, 3, "float32") for _ in range(MANY)], host)
    slopes = gb.grad(gb.wrap(jax.jit(lambda tree: sum(x @ x for x in tree)), "jax"))(weights)
    assert {each[0].item() for each in gb.convert(slopes, "numpy")} == {6}


def test_tracked_leaves_that_a_jitted_function_never_reads_make_no_other_program():
    @jax.jit
    def step(x, speed, report):
        return x * jnp.sin(speed) + (report if len(x) > 2 else 0), x * speed

    def rollout(step, x, speed, report):
        for _ in range(3):
            x, report = step(x, speed, report)
        return (x + report).sum()

    def listen(event, seconds, fun_name="", **details):
        compiled.extend([fun_name] * event.endswith("backend_compile_duration"))

    for size, programs in (2, 1), (3, 3):  # for the longer arrays it does read its last argument
        x, speed, report = (torch.full((size,), n, requires_grad=n < 3) for n in (1.0, 2.0, 3.0))
        compiled = []
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            rollout(gb.wrap(step, "jax"), x, speed, report).backward()
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert 0 < compiled.count("jit(step)") <= programs
        given = [each.detach().numpy() for each in (x, speed, report)]
        expected = jax.grad(rollout, (1, 2))(step, *given)
        close(x.grad, expected[0]), close(speed.grad, expected[1])
    leaves = [torch.ones(2, requires_grad=True) for _ in range(3)]
    gb.wrap(step, "jax")(*leaves)[0].sum().backward()
    assert leaves[2].grad.tolist() == [0, 0]


def counting(values):
    """Ten floating arrays and ten integer ones, in torch."""
    return [(each * values[0]).sin() for each in values], [each.long() + 1 for each in values]


def check_counting(wrapped, transform=lambda fn: fn):
    arrays = [jnp.full((i % 3 + 1,) * (i % 3), i + 1.0) for i in range(10)]

    def loss(arrays, run):
        floats, integers = run(arrays)
        return sum(each.sum() for each in floats), integers

    grads, integers = transform(jax.grad(lambda x: loss(x, wrapped), has_aux=True))(arrays)
    tensors = [torch.tensor(np.asarray(each), requires_grad=True) for each in arrays]
    loss(tensors, counting)[0].backward()
    for grad, integer, tensor in zip(grads, integers, tensors, strict=True):
        close(grad, tensor.grad, 1e-5), close(integer, tensor.detach() + 1)
        assert integer.dtype == jnp.int32 and grad.shape == tensor.shape
    with pytest.raises(Exception, match="do not fit"):
        jax.block_until_ready(transform(wrapped)([each * 2**30 for each in arrays]))


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_the_packs_in_which_arrays_go_to_another_device(dtype):
    """A `device=` takes that route even if it names the CPU."""
    check_counting(gb.wrap(counting, "torch", device="cpu", dtype=dtype))


def test_results_are_written_to_xlas_buffers_together_as_on_a_gpu(monkeypatch):
    def as_on_device(self, _, outputs, *inputs):
        adapter = self._staged.guest.adapter
        self._fill(
            outputs, inputs, adapter, "cpu", lambda x: torch.from_numpy(unlocked(np.asarray(x)))
        )

    monkeypatch.setattr(callback._Callback, "on_host", as_on_device)
    monkeypatch.setattr(callback.views, "SMALL", 0)
    check_counting(gb.wrap(counting, "torch", dtype="float64"), jax.jit)


def test_a_jitted_guest_sees_whatever_happens_to_a_parameter_between_calls():
    weights = [torch.nn.Parameter(torch.full((4, 4), float(i))) for i in range(MANY)]
    same = gb.wrap(jax.jit(lambda tree: tree), "jax")
    changes = [
        lambda w: w.data.add_(torch.arange(4.0)),
        lambda w: w.detach().numpy().__imul__(2),
        lambda w: w.data.t_(),
        lambda w: setattr(w, "data", w.data.T),
        lambda w: setattr(w, "data", w.data.contiguous().view(2, 8)),
        lambda w: setattr(w, "data", w.data[1]),
        lambda w: w.share_memory_().data.neg_(),
        lambda w: setattr(w, "data", w.data.double()),
    ]
    for change in changes:
        results, before = same(weights), weights[1].detach().clone()
        change(weights[1])
        close(results[1], before, 0)
        close(double(weights)[1], 2 * weights[1], 0)


def test_many_gradients_of_any_layout_reach_xlas_buffers():
    def total(arrays):
        return (arrays[0].T * torch.arange(6.0).view(3, 2)).sum() + sum(x.sum() for x in arrays[1:])

    arrays = [jnp.ones((2, 3)), jnp.ones(0), *[jnp.ones(())] * MANY, jnp.ones((2, 2))]
    grads = jax.jit(jax.grad(gb.wrap(total, "torch")))(arrays)
    close(grads[0], np.arange(6).reshape(3, 2).T)
    assert all((x == y).all() for x, y in zip(grads[1:], arrays[1:], strict=True))
