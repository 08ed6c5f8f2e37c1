"""JAX inside torch inside a JAX program finishes, as does an exit with calls in flight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from libraries import close, run_python
from wrap_routes import X, raises

import gradbridge as gb

x32 = X.astype("float32")


def through_torch(fn, *constants):
    inner = gb.wrap(fn, "jax")
    return gb.wrap(lambda x: inner(x, *constants) * 1, "torch")


def test_with_no_eager_call_first_and_two_levels_deep():
    weight = gb.convert(x32, "jax")
    for f in (
        through_torch(jax.jit(lambda x: jnp.sin(x) * weight)),
        through_torch(lambda x, w: jnp.sin(x) * w * jnp.ones(3), weight),
        through_torch(jax.jit(through_torch(jax.jit(lambda x: jnp.sin(x) * weight)))),
    ):
        close(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x32), np.cos(X) * X)


def test_a_bridge_to_jax_inside():
    bridge = gb.AutodiffBridge("torch", "jax")
    f = gb.wrap(lambda x: bridge.from_target(gb.xp.sin(bridge.into_target(x))), "torch")
    close(jax.jit(jax.grad(lambda x: f(x).sum()))(x32), np.cos(X))


def test_an_array_that_is_pinned_to_the_outer_programs_device_is_refused():
    weight = jax.device_put(x32, jax.devices()[0])
    with raises("could wait forever"):
        jax.jit(through_torch(lambda x: x * weight))(x32).block_until_ready()


@pytest.mark.usefixtures("optimized_xla")
def test_from_threads_and_with_calls_in_flight_at_exit():
    """In a process of its own, since a failure is a hang or an abort."""
    code = """
        import atexit, concurrent.futures, gc, jax, jax.numpy as jnp, numpy as np, gradbridge as gb

        atexit.unregister(gc.freeze)  # exit as a user's program does
        native = lambda v: jnp.sin(v @ v)
        inner = gb.wrap(jax.jit(native), "jax")
        outer = gb.wrap(lambda v: inner(v) * 1, "torch")
        slope = lambda f: jax.jit(jax.grad(lambda v: sum(f(v * i @ v).sum() for i in (1, 2, 3))))
        step, x = slope(outer), jnp.eye(200) / 2
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            reference = slope(native)
            for found in pool.map(lambda _: np.asarray(step(x)), range(12)):
                np.testing.assert_allclose(found, reference(x), 1e-4, 1e-4)
        in_flight = [step(x) for _ in range(5)]
        for _ in range(5):
            step(x)
    """
    run_python(code, timeout=300)
