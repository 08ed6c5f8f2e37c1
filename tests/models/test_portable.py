"""The functions that gradbridge returns can be pickled and copied wherever the user's own can."""

import copy
import inspect
import pickle
import pickletools

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import jax_models
import numpy as np
import pytest
import torch
from libraries import close, run_python

import gradbridge as gb

V = np.array([1.0, 2.0])


def energy(x, scale=1.0):
    """A sum of squares."""
    return (x**2).sum() * scale


def energy_vjp(grad, out, x):
    return 2 * x * grad


MAKERS = {
    "wrap": lambda fn: gb.wrap(fn, "torch", dtype="float32"),
    "grad": gb.grad,
    "value_and_grad": lambda fn: gb.value_and_grad(fn, argnums=(0,)),
    "primitive": lambda fn: gb.primitive(fn, energy_vjp),
    "no_grad": gb.no_grad(),
    "autocast": gb.amp.autocast("bfloat16"),
    "checkpointing": gb.checkpointing("balanced"),
    "all": lambda fn: gb.no_grad()(gb.grad(gb.wrap(fn, "torch"))),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@gb.wrap("jax")
@jax.jit
def decorated(x):
    return x * 2


class Scaled:
    scale = 1.0

    def energy(self, x):
        return energy(x, self.scale)

    @gb.no_grad()
    def twice(self, x):
        return 2 * self.energy(x)


@each_maker
def test_round_trips(make):
    made = make(energy)
    expected = repr(made(V))
    for twin in (
        pickle.loads(pickle.dumps(made, 2)),
        pickle.loads(cloudpickle.dumps(make(lambda x: energy(x)))),
        copy.deepcopy(made),
    ):
        assert repr(twin(V)) == expected
    assert (made.__name__, made.__doc__) == ("energy", "A sum of squares.")
    assert inspect.signature(made) == inspect.signature(energy)


@each_maker
def test_a_copy_of_an_object_calls_its_own_method(make):
    original = Scaled()
    original.f = make(original.energy)
    before = repr(original.f(V))
    for twin in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        twin.scale = 3.0
        assert repr(twin.f(V)) == repr(make(twin.energy)(V)) != before == repr(original.f(V))


def modules_named(stored):
    """Those of ours that a pickle names, or one that it holds."""
    found = set()
    for _, value, _ in pickletools.genops(stored):
        if isinstance(value, bytes) and value[:1] == pickle.PROTO and value[-1:] == pickle.STOP:
            found |= modules_named(value)
        elif isinstance(value, str) and value.startswith("gradbridge"):
            found.add(value.partition(":")[0])
    return found


def test_pickles_name_only_paths_that_last():
    makers = [*MAKERS.values(), gb.jacobian, gb.hessian, gb.checkpoint, gb.differentiable]
    modules = [gb.as_module(*jax_models.build(kind)) for kind in ("nnx", "linen", "equinox")]
    apply = gb.wrap_module(torch.nn.Linear(2, 1))[0]
    stored = pickle.dumps([[make(energy) for make in makers], modules, apply])
    assert modules_named(stored) == {"gradbridge", "gradbridge._released"}
    assert len(pickle.loads(stored)) == 3


def test_a_saved_model_opens_before_anything_is_imported(tmp_path):
    module = gb.as_module(eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)))
    apply, params, _ = gb.wrap_module(torch.nn.Linear(2, 1), "numpy")
    torch.save([module, apply, params, gb.no_grad()(gb.wrap(np.sum, "numpy"))], tmp_path / "saved")
    printed = run_python(f"""
        import torch
        module, apply, params, total = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
        x = torch.ones(2)
        print(module(x).item(), apply(params, {{}}, x.numpy())[0].item(), total(x).item())
    """)
    expected = [module(torch.ones(2)).item(), (params["weight"].sum() + params["bias"]).item(), 2]
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-6)


def test_a_deep_copy_of_a_module_trains_itself_and_can_be_wrapped():
    original = torch.nn.Linear(2, 1)
    original.forward = gb.wrap(original.forward, "torch")
    twin = copy.deepcopy(original)
    twin(torch.ones(2)).sum().backward()
    assert original.bias.grad is None and twin.bias.grad == 1
    apply, params, buffers = gb.wrap_module(original, "numpy")
    apply = pickle.loads(pickle.dumps(apply))
    assert gb.grad(lambda p: apply(p, buffers, np.ones(2, "f"))[0].sum())(params)["bias"] == 1


def test_what_has_a_name_goes_by_it():
    for function in (decorated, Scaled.twice):
        assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert pickle.loads(pickle.dumps(Scaled().twice))(V) == 10
    close(pickle.loads(pickle.dumps(gb.wrap(jnp.tanh, "jax")))(V), np.tanh(V))


def test_a_wrapped_method_compiles_whole():
    class Layer(torch.nn.Module):
        @gb.wrap("torch")
        def forward(self, x):
            return x * 2

    assigned = torch.nn.Identity()
    assigned.forward = gb.wrap(lambda x: x * 2, "numpy")
    for model in (Layer(), Layer().forward, torch.nn.Sequential(Layer()), assigned):
        close(torch.compile(model, fullgraph=True, backend="eager")(torch.ones(1)), np.array([2]))


def test_a_scripts_function_goes_by_name_in_pickle_and_whole_in_cloudpickle():
    printed = run_python("""
        import pickle, cloudpickle, gradbridge as gb

        @gb.no_grad()
        def power(x, n):
            return x * power(x, n - 1) if n else 1

        print(pickle.loads(pickle.dumps(power)) is power)
        stored = cloudpickle.dumps(power)
        del power
        print(pickle.loads(stored)(2, 3))
    """)
    assert printed == "True\n8\n"
