"""Record what a release stores and promises: `python tests/release/record.py COMMIT`.

Run it once per release, with that release installed. The tests hold every later one to its files.
The folders of `stored/` are named by commit: 9f27a4d is version 0.1.0, and c3f81bf is 0.2.0.
"""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import released_code
import torch

import gradbridge as gb

STORED = Path(__file__).parent / "stored"
MODULES = ["", ".amp", ".adapters", ".testing", ".autodiff.xp", ".autodiff.xp.fft"]
MODULES += [".autodiff.xp.linalg", ".autodiff.xp.special"]
# The members that docs/adding-an-adapter.md gives to authors.
ADAPTER = """
    xp owns require native_dtype dtype_name devices device_name to_device default_device values
    to_host from_host from_dlpack export_obstacle import_obstacle cast clone finish kernel set_at
    add_at indexes_leading_axes buffer immutable honours_read_only fast_casts writes_in_place
    shape_of dtype_of device_of to_dlpack streams
""".split()  # noqa: SIM905
GUEST = (
    "vjp traced detach snapshot stack unstack move_natively as_annotated recording higher_order "
    "takes_recording_arrays"
)
ROLES = {
    "Adapter": "",
    "GuestAdapter": GUEST,
    "HostAdapter": f"{GUEST} attach needs_gradient is_zero staging callback",
}


def parameters(function):
    """[name, kind, default] of each, or None for what is not a function."""
    if not callable(function):
        return None
    found = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in found]


def members(cls):
    if cls.__name__ in ROLES:
        return [*ADAPTER, *ROLES[cls.__name__].split()]
    inherited = dir(Exception if issubclass(cls, Exception) else object)
    special = [x for x in dir(cls) if x.startswith("__") and callable(getattr(cls, x))]
    return [x for x in dir(cls) if x not in inherited and (x[0] != "_" or x in special)]


def public_names():
    """The parameters of every public name, by its dotted path."""
    found = {}
    for module in (importlib.import_module(f"gradbridge{each}") for each in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            made_by_us = name in ("Tensor", "BridgeError")
            found[path] = None if made_by_us else parameters(value)
            for member in members(value) if isinstance(value, type) else ():
                called = not member.startswith("__")  # Python itself calls the others
                found[f"{path}.{member}"] = parameters(getattr(value, member)) if called else None
    return found


def scaler():
    made = gb.amp.LossScaler(scale=64, growth_factor=4, backoff_factor=0.25, growth_interval=3)
    for finite in (False, True, True):
        made.update(finite)
    return made


def objects():
    leaf = gb.tensor(np.array([1.0, 2.0], "float32"), requires_grad=True)
    (leaf * leaf).sum().backward()
    half = gb.Backend("numpy", dtype="float16")
    with gb.trace() as report:
        gb.convert(np.ones(4, "float32"), half)
    return {
        "leaf": leaf,
        "constant": gb.tensor(torch.arange(3)),
        "backend": half,
        "bridge": gb.AutodiffBridge(gb.Backend("torch", device="cpu", dtype="float32"), half),
        "scaler": scaler(),
        "dtype": gb.xp.bfloat16,
        "report": report,
    }


def functions():
    """Each kind of function that gradbridge returns, around a sum of squares."""
    energy = released_code.energy
    return {
        "wrap": gb.wrap(energy, "torch"),
        "wrap with options": gb.wrap(
            energy, "jax", device="cpu", dtype="float16", out_shapes=(), scale_gradients=True
        ),
        "primitive": gb.primitive(energy, released_code.energy_vjp),
        "checkpoint": gb.checkpoint(energy),
        "differentiable": gb.differentiable(energy),
        "autocast": gb.amp.autocast("bfloat16")(energy),
        "checkpointing": gb.checkpointing("balanced")(energy),
        "no_grad": gb.no_grad()(energy),
        "grad": gb.grad(gb.wrap(energy, "jax")),
        "value_and_grad": gb.value_and_grad(energy),
        "jacobian": gb.jacobian(energy),
        "hessian": gb.hessian(energy),
    }


def batch():
    return np.sin(np.arange(18, dtype="float32")).reshape(6, 3)


def modules():
    """A module from `as_module` for each kind of model."""
    linen = released_code.LinenNet()
    return {
        "nnx": gb.as_module(released_code.NnxNet()),
        "linen": gb.as_module(linen, linen.init(jax.random.key(0), batch(), train=False)),
        "equinox": gb.as_module(*eqx.nn.make_with_state(released_code.EquinoxNet)()),
    }


def trained(module):
    """The module's `state_dict` after two steps of SGD."""
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (module(torch.tensor(batch())) - 1).square().mean().backward()
        optimizer.step()
    return module.state_dict()


def applied():
    """`wrap_module`'s results, with and without its options."""
    torch.manual_seed(0)
    module = released_code.TorchNet()
    with_options = gb.wrap_module(module, "numpy", dtype="float64", trainable_only=True)
    return [gb.wrap_module(module), with_options]


def main(commit):
    folder = STORED / commit
    folder.mkdir()
    # A report holds the file and line of each call, which must not show where this ran.
    objects.__code__ = objects.__code__.replace(co_filename="record.py")
    lines = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in public_names().items())
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "scaler.json").write_text(json.dumps(scaler().state_dict()) + "\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[3.0, 5.0]]), "bias": torch.zeros(1)})
    model.bridge = objects()["bridge"]
    torch.save(model, folder / "model.pt")
    (folder / "scaler_state.pickle").write_bytes(pickle.dumps(scaler().state()))
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions()))
    (folder / "apply.pickle").write_bytes(pickle.dumps(applied()))
    for kind, module in modules().items():
        torch.save(module, folder / f"{kind}.pt")
        torch.save(trained(module), folder / f"{kind}_trained.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
