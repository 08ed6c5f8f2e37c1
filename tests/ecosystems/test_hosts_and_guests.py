"""TensorFlow and MLX as hosts and guests, beyond what every pair does."""

import concurrent.futures
import functools
import gc
import re
import runpy
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
import torch
from ecosystem_routes import (
    ECOSYSTEMS,
    cases,
    close,
    compiled,
    each_ecosystem,
    gradient,
    gradients,
    keras,
    make,
    namespace,
    read,
    tf,
    wrapped,
)

import gradbridge as gb

tensorflow = pytest.mark.tensorflow
each_host = pytest.mark.parametrize("host", cases(*ECOSYSTEMS, "tensorflow.function"))
cube = gb.wrap(lambda x: x**3, "torch")


# As guests


@each_ecosystem
def test_batches_and_forward_mode(ecosystem):
    fn = wrapped(ecosystem, lambda xp, x: xp.sum(x * x * x))
    rows = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    close(torch.vmap(torch.func.grad(fn))(rows), 3 * rows**2)
    close(torch.func.hessian(fn)(rows[0]), [[6, 0], [0, 12]])
    close(jax.jit(jax.vmap(jax.jacfwd(fn)))(jnp.array(rows.numpy())), 3 * rows**2)
    assert jax.vmap(fn)(jnp.zeros((0, 2))).shape == (0,)


@each_ecosystem
def test_its_own_autograd_decides(ecosystem):
    stop = mx.stop_gradient if ecosystem == "mlx" else tf.stop_gradient
    if ecosystem == "mlx":
        steep = mx.custom_function(lambda x: x * 1)
        steep.vjp(lambda x, cotangent, out: 7 * cotangent)
    else:
        steep = tf.custom_gradient(lambda x: (x * 1, lambda cotangent: 7 * cotangent))

    def outputs(x):
        y = steep(x)
        return stop(x), y, y, x

    fn = gb.wrap(outputs, ecosystem)
    weighted = lambda x: sum(y * w for y, w in zip(fn(x), (1000, 1, 10, 100), strict=True))  # noqa: E731
    close(gradient("torch", weighted, [1.0]), [177])


@each_ecosystem
def test_backward_has_the_random_numbers_of_forward(ecosystem):
    uniform = functools.partial((mx if ecosystem == "mlx" else tf).random.uniform, shape=(8,))
    noisy, x = gb.wrap(lambda x: x * uniform(), ecosystem), torch.ones(8, requires_grad=True)
    first, second = noisy(x), noisy(x)
    close(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(second, noisy(x))


@each_ecosystem
def test_a_change_before_backward(ecosystem):
    factor, x = [2.0], torch.ones(2, requires_grad=True)
    y = gb.wrap(lambda x: x * factor[0], ecosystem)(x)
    factor[0] = 3.0
    for _ in range(2):  # MLX runs the function again for the second
        close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], [2, 2])


@each_ecosystem
def test_a_closure_that_its_library_records_is_refused(ecosystem):
    def outer(w):
        with pytest.raises(gb.BridgeError, match="Pass such arrays in"):
            gb.wrap(lambda x: x * w, ecosystem)(torch.ones(2, requires_grad=True))
        return gb.wrap(lambda x: x * w, ecosystem)(w)  # with its own arrays, it gets its gradient

    close(gradient(ecosystem, outer, [1, 2]), [2, 4])


@each_ecosystem
def test_inside_itself_by_way_of_torch(ecosystem):
    inner = wrapped(ecosystem, lambda xp, x: x * x)
    close(gradient(ecosystem, gb.wrap(lambda x: inner(x) * x, "torch"), [1, 2]), [3, 12])


@each_ecosystem
def test_from_several_threads(ecosystem):
    fn = wrapped(ecosystem, lambda xp, x: x * x)

    def both(x):
        return gradient("torch", fn, [x]), read(gradient(ecosystem, cube, [x]))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for x, (as_guest, as_host) in enumerate(pool.map(both, range(6))):
            close(as_guest, [2 * x]), close(as_host, [3 * x**2])


@each_ecosystem
def test_a_torch_parameter_that_a_guest_closes_over_is_refused(ecosystem):
    weight = torch.full((2,), 3.0, requires_grad=True)
    with pytest.raises(gb.BridgeError, match="closes over a torch"):
        gradient("torch", gb.wrap(lambda x: x * weight, ecosystem), [1, 2])
    close(gradient("torch", gb.wrap(lambda x: x * weight.detach(), ecosystem), [1, 2]), [3, 3])


def test_a_torch_guest_whose_gradient_an_mlx_array_would_swallow_is_refused():
    factor = mx.array([1.0, 2.0])
    with pytest.raises(gb.BridgeError, match="returned an array of mlx"):
        gradient("mlx", gb.wrap(lambda x: x * factor, "torch"), [1, 2])


@each_ecosystem
def test_writes_on_the_hosts_side_before_backward(ecosystem):
    x = torch.tensor([1.0, 4.0], requires_grad=True)
    hidden = x * 1
    y = wrapped(ecosystem, lambda xp, x: xp.sqrt(x) + x * x)(hidden)
    hidden.zero_()
    y.mul_(2).sum().backward()
    close(x.grad, [5, 16.5])


def test_an_mlx_module_that_is_given_its_statistics_updates_them_once():
    def apply(module, state, x):
        module.update(state)
        return module(x)[0] ** 3, module.running_mean

    norm, batch = mlx.nn.BatchNorm(2), [[1.0, 2.0], [0.0, -1.0], [5.0, 2.0]]
    state, x = gb.convert(norm.parameters(), "torch"), torch.tensor(batch, requires_grad=True)
    state["weight"].requires_grad_()
    out, mean = gb.wrap(functools.partial(apply, norm), "mlx")(state, x)
    out.sum().backward()
    reference = torch.nn.BatchNorm1d(2)
    (reference(torch.tensor(batch))[0] ** 3).sum().backward()
    close(state["weight"].grad, reference.weight.grad)
    close(mean, reference.running_mean)


def test_an_mlx_guest_may_write_to_its_argument():
    def double_first(x):
        x[0] = 2 * x[0]
        return x * x

    close(gradient("torch", gb.wrap(double_first, "mlx"), [1, 2]), [8, 4])
    close(gb.wrap(double_first, "mlx")(x := mx.array([1.0, 2.0])), [4, 4])
    close(x, [1, 2])


@tensorflow
@pytest.mark.parametrize("host", ["torch", "jax.jit", "numpy"])
def test_a_closed_over_variable_must_be_passed_in(host):
    weight, frozen = tf.Variable([3.0], name="weight"), tf.Variable([3.0], trainable=False)
    with pytest.raises(Exception, match=r"tf\.Variable 'weight:0'.*Pass it in"):
        read(gradient(host, gb.wrap(lambda x: x * weight, "tensorflow"), [1]))
    fixed = gb.wrap(lambda x: x * frozen * tf.stop_gradient(weight), "tensorflow")
    close(gradient(host, fixed, [1]), [9])


@tensorflow
def test_a_keras_model_as_a_guest_of_torch():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(3, 1)])
    weights = [each.requires_grad_() for each in gb.convert(model.trainable_variables, "torch")]
    apply = gb.wrap(lambda weights, ids: model.stateless_call(weights, [], ids)[0], "tensorflow")
    apply(weights, torch.tensor([[2, 2], [0, 2]])).sum().backward()
    close(weights[0].grad, [[1], [0], [3]])

    dense = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    with pytest.raises(gb.BridgeError, match="stateless_call"):
        gradient("torch", gb.wrap(dense, "tensorflow"), [[1, 2]])
    fixed = gb.convert(dense.trainable_variables, "tensorflow")
    frozen = gb.wrap(lambda x: dense.stateless_call(fixed, [], x)[0], "tensorflow")
    close(gradient("torch", frozen, [[1, 2]]), [[1, 1]])


# As hosts


@each_host
def test_the_forward_runs_once_and_is_freed(host):
    seen = []

    def dropped(x):
        out = torch.nn.functional.dropout(x) * x
        seen.append(weakref.ref(out))
        return out

    fn, total = gb.wrap(dropped, "torch", out_shapes=(64,)), namespace(host).sum

    def both(x):
        outputs = []
        return *gradients(host, lambda x: total(outputs.append(fn(x)) or outputs[0]), [x]), *outputs

    step = compiled(host, both)
    for _ in range(6):
        grad, out = map(read, step(make(host, np.ones(64))))
        assert 0 < np.count_nonzero(out) < 64
        close(grad, 2 * out)
    gc.collect()
    assert len(seen) == 6 and not any(each() is not None for each in seen[:-2])


@each_host
def test_a_third_derivative_in_half_precision_and_a_guests_dtype(host):
    fn, total = gb.wrap(lambda x: x**4, "torch", dtype="float64"), namespace(host).sum
    slope = lambda f: lambda x: gradients(host, lambda x: total(f(x)), [x])[0]  # noqa: E731
    close(gradient(host, slope(slope(fn)), [1, 2], "bfloat16"), [24, 48])


@each_host
def test_a_guest_cannot_write_to_the_hosts_array(host):
    x = make(host, [-1, 2])
    close(compiled(host, gb.wrap(lambda x: x.relu_(), "torch"))(x), [0, 2])
    close(x, [-1, 2])


@each_host
def test_a_closed_over_parameter_is_refused(host):
    with pytest.raises(Exception, match="closes over a torch tensor"):
        gradient(host, gb.wrap(torch.nn.Linear(2, 1), "torch"), [1, 2])


@each_host
def test_a_torch_module_as_a_pure_function(host):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh())
    apply, params, buffers = gb.wrap_module(module, host.partition(".")[0])
    batch = np.array([[1, 2], [0, -1], [3, 1]], "float32")

    def model(weight):
        return apply({**params, "0.weight": weight}, buffers, make(host, batch), key=0)[0]

    module(torch.tensor(batch)).sum().backward()
    close(gradient(host, model, read(params["0.weight"])), module[0].weight.grad)


def test_the_transformations_of_mlx():
    x, ones = mx.array([1.0, 2.0]), mx.ones(2)
    value, grad = mx.value_and_grad(lambda x: cube(x).sum())(x)
    close(value, 9.0), close(grad, [3, 12])
    close(mx.vjp(cube, [x], [2 * ones])[1][0], [6, 24])
    close(mx.jvp(cube, [x], [2 * ones])[1][0], [6, 24])
    close(mx.jvp(mx.grad(lambda x: cube(x).sum()), [x], [ones])[1][0], [6, 12])
    close(mx.grad(lambda x: mx.checkpoint(cube)(x).sum())(x), [3, 12])
    mixed = gb.wrap(lambda x, y: (x * y, x.argmax()), "torch")
    close(mx.jvp(lambda y: mixed(x, y)[0], [x], [ones])[1][0], [1, 2])


@pytest.mark.parametrize(
    "transform",
    [mx.compile, mx.vmap, lambda fn: mx.vmap(lambda c: mx.vjp(fn, [mx.array(1.0)], [c])[1])],
)
def test_mlx_without_values_is_refused(transform):
    for fn in (cube, lambda x: mx.array(gb.convert(x, "numpy"))):
        with pytest.raises(gb.BridgeError, match=r"mx\.compile and mx\.vmap|gb\.wrap"):
            transform(fn)(mx.ones(2))
    close(mx.compile(gb.wrap(mx.square, "mlx"))(mx.array([3.0])), [9])


def test_a_call_on_an_inner_gradient_of_mlx_keeps_the_outer_graph():
    def penalty(fn, x):
        value, slope = mx.value_and_grad(lambda y: (mx.sin(y * x) * y).sum())(x)
        return (fn(slope) + fn(value) + fn(x)).sum()

    x = mx.array([0.5, 1.0])
    found, native = (mx.grad(lambda x, f=f: penalty(f, x))(x) for f in (cube, lambda x: x**3))
    close(found, native)


def test_an_inner_gradient_of_mlx_does_not_let_the_outer_ones_array_out():
    data = mx.ones(1) * 2

    def loss(x, leaving):
        inner = mx.grad(lambda y: (y * x).sum())(mx.ones(1))
        return (inner * mx.array(gb.convert(leaving(x), "numpy"))).sum()

    for leaving in (lambda x: x), (lambda x: x * data):
        for x in mx.ones(1), mx.array([3.0]):  # only the first has a graph that shows its mark
            with pytest.raises(gb.BridgeError, match=r"gb\.wrap"):
                mx.grad(functools.partial(loss, leaving=leaving))(x)
    close(mx.grad(lambda x: loss(x, lambda _: mx.stop_gradient(data)))(mx.ones(1)), [2])
    close(mx.grad(lambda x: loss(x, mx.stop_gradient))(mx.full(1, 3.0)), [3])


def test_nor_does_it_let_that_array_over_a_bridge():
    def loss(x):
        inner = mx.grad(lambda y: (y * x).sum())(mx.ones(1))
        return inner.sum() * gb.AutodiffBridge("mlx", "numpy").into_target(x).item()

    with pytest.raises(gb.BridgeError, match=r"gb\.wrap"):
        mx.grad(loss)(mx.array([3.0]))


def test_an_mlx_array_that_is_assigned_to_after_the_call():
    def loss(x):
        x = x * 1
        y = cube(x)
        x[0] = 5.0
        y[1] = 0.0
        return y.sum()

    close(mx.grad(lambda x: mx.grad(loss)(x).sum())(mx.array([1.0, 2.0])), [6, 0])


def test_a_torch_loss_trains_an_mlx_module():
    def trained(loss):
        mx.random.seed(0)
        model, optimizer = mlx.nn.Linear(2, 3), mlx.optimizers.Adam(0.1)
        x, labels = mx.random.normal((8, 2)), mx.arange(8) % 3
        for _ in range(5):
            _, grads = mlx.nn.value_and_grad(model, lambda: loss(model(x), labels))()
            optimizer.update(model, grads)
        return model.weight

    foreign = gb.wrap(lambda x, y: torch.nn.functional.cross_entropy(x, y.long()), "torch")
    close(trained(foreign), trained(lambda x, y: mlx.nn.losses.cross_entropy(x, y).mean()))


@tensorflow
@pytest.mark.parametrize("host", ["tensorflow", "tensorflow.function"])
def test_tapes_around_a_call(host):
    x, fn = tf.Variable([1.0, 2.0]), compiled(host, cube)
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape(persistent=True) as inner:
            y = fn(x)
            picked = tf.gather(y, [1])  # its gradient is sparse
        slope = inner.gradient(y, x)
    x.assign([5.0, 5.0])
    close(slope, [3, 12])
    close(inner.gradient(picked, x), [0, 12])
    close(outer.gradient(slope, x), [6, 12])
    close(inner.jacobian(y, x), [[3, 0], [0, 12]])
    x = x.value()
    with tf.autodiff.ForwardAccumulator(x, tf.ones(2)) as forward:
        y = fn(x)
        with pytest.raises(gb.BridgeError, match=r"gb\.wrap"):
            gb.convert(y, "torch")
    close(forward.jvp(y), [75, 75])


@tensorflow
def test_forward_mode_inside_a_function():
    @tf.function
    def tangents(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones(2)) as forward:
            y = cube(x)
            (slope,) = gradients("tensorflow", lambda x: tf.reduce_sum(cube(x)), [x])
        return forward.jvp(y), forward.jvp(slope), tf.gradients(cube(x), x)[0]

    first, second, by_graph = tangents(tf.constant([1.0, 2.0]))
    close(first, [3, 12]), close(second, [6, 12]), close(by_graph, [3, 12])


@tensorflow
def test_keras_layers_train_as_native_ones_do():
    class Gate(keras.layers.Layer):
        def __init__(self, fn):
            super().__init__()
            self.fn, self.factor = fn, self.add_weight(shape=(2,), initializer="ones")

        def call(self, x):
            return self.fn(x, self.factor)

    def trained(gate, last):
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(2), Gate(gate), keras.layers.Lambda(last)
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile("sgd", "mse", jit_compile=False)
        data = np.random.default_rng(0).standard_normal((10, 2), "float32")
        model.fit(data, data, batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()

    ours = trained(gb.wrap(lambda x, w: torch.tanh(x) * w, "torch"), cube)
    for pair in zip(ours, trained(lambda x, w: tf.tanh(x) * w, lambda x: x**3), strict=True):
        close(*pair)


@tensorflow
def test_autograph_leaves_gradbridge_alone(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    apply, params, buffers = gb.wrap_module(torch.nn.Identity(), "tensorflow")
    widen = gb.AutodiffBridge("tensorflow", gb.Backend("tensorflow", dtype="float64"))

    @tf.function
    def step(x):
        y = apply(params, buffers, cube(x))[0] * gb.convert(np.float32(2), "tensorflow")
        return widen.into_target(y)

    close(step(tf.constant([1.0, 2.0])), [2, 16])


@tensorflow
def test_loops_branches_and_batches_in_a_function():
    def looped(x):
        step = lambda i, x: (i + 1, tf.cond(x[0] > 0, lambda: cube(x), lambda: x))  # noqa: E731
        return tf.while_loop(lambda i, x: i < 2, step, (0, x))[1]

    close(gradient("tensorflow.function", looped, [1.0, 1.25]), [9, 9 * 1.25**8])
    rows = make("tensorflow", [[1, 2], [3, 4]])
    each = lambda x: gradients("tensorflow", lambda x: tf.reduce_sum(cube(x)), [x])[0]  # noqa: E731
    close(tf.vectorized_map(each, rows), [[3, 12], [27, 48]])
    close(gradient("tensorflow.function", lambda x: tf.map_fn(cube, x), [[1, 2]]), [[3, 12]])
    for host in ("tensorflow", "tensorflow.function"):
        with pytest.raises(Exception, match="vectorized_map drops"):
            gradient(host, lambda x: tf.vectorized_map(cube, x), [[1, 2]])


@tensorflow
def test_a_function_learns_which_sizes_vary():
    fn = gb.wrap(lambda x: (x[:4] * 2, x.sum(0)), "torch")
    traced = tf.function(lambda x: fn(x)).get_concrete_function(tf.TensorSpec((None, 3)))
    assert [each.shape.as_list() for each in traced.outputs] == [[None, 3], [3]]
    close(traced(tf.ones((5, 3)))[1], [5, 5, 5])
    with pytest.raises(Exception, match="unknown number of axes"):
        tf.function(lambda x: fn(x)).get_concrete_function(tf.TensorSpec(None))
    with pytest.raises(tf.errors.OpError, match="out_shapes"):
        tf.function(gb.wrap(lambda x: x[x > 0], "torch"))(tf.constant([1.0, -1.0]))


@tensorflow
def test_each_call_in_a_function_keeps_the_variables_that_it_saw():
    def summed(x):
        total, factor = 0, None
        for factor in (2.0, 3.0):
            total += gb.wrap(lambda x: x * factor, "torch")(x)  # noqa: B023
        return total

    close(gradient("tensorflow.function", summed, [1]), [5])


@tensorflow
def test_what_a_function_cannot_do_is_refused():
    with pytest.raises(Exception, match="jit_compile=False"):
        tf.function(lambda x: cube(x), jit_compile=True)(tf.ones(2))
    with pytest.raises(Exception, match=r"inside tf\.function.*gb\.wrap"):
        tf.function(lambda x: gb.convert(x, "torch"))(tf.ones(2))
    captured = tf.ones(2)
    with pytest.raises(Exception, match="a tape may watch it at any later call"):
        tf.function(lambda: gb.convert(captured, "numpy"))()


@tensorflow
def test_the_keras_example_trains_as_keras_own_loss_does():
    import torch_loss_in_keras

    ours, native, squares = torch_loss_in_keras.main()
    close(ours, native)
    assert abs(ours[-1]) < 0.1 and squares[-1] > 1


@tensorflow
def test_the_manuals_tensorflow_snippets(tmp_path):
    page = (Path(__file__).parents[2] / "docs/tensorflow-and-mlx.md").read_text()
    blocks = re.findall(r"^```python tensorflow\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (script := tmp_path / "snippets.py").write_text("\n".join(blocks))  # AutoGraph reads the source
    assert blocks and "step" in runpy.run_path(str(script))
