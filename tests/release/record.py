"""Record what a release stores and promises: `python tests/release/record.py COMMIT`.

Run it once per release, with that release installed. The tests hold every later one to its files.
"""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import gradbridge as gb

STORED = Path(__file__).parent / "stored"
MODULES = ["", ".amp", ".adapters", ".testing", ".autodiff.xp", ".autodiff.xp.fft"]
MODULES += [".autodiff.xp.linalg"]
# The members that docs/adding-an-adapter.md gives to authors.
ADAPTER = """
    xp owns require native_dtype dtype_name devices device_name to_device default_device values
    to_host from_host from_dlpack export_obstacle import_obstacle cast clone finish kernel set_at
    add_at indexes_leading_axes buffer immutable honours_read_only fast_casts writes_in_place
""".split()  # noqa: SIM905


def parameters(function):
    """[name, kind, default] of each, or None for what is not a function."""
    if not callable(function):
        return None
    found = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in found]


def members(cls):
    if cls.__name__ == "Adapter":
        return ADAPTER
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


def main(commit):
    folder = STORED / commit
    folder.mkdir()
    lines = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in public_names().items())
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "scaler.json").write_text(json.dumps(scaler().state_dict()) + "\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[3.0, 5.0]]), "bias": torch.zeros(1)})
    model.bridge = objects()["bridge"]
    torch.save(model, folder / "model.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
