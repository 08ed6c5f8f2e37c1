"""What each release stored still opens, and what it offered can still be called."""

import copy
import json
import pickle
import pickletools
import pkgutil

import jax
import numpy as np
import pytest
import record
import released_code
import torch
from libraries import close, run_python

import gradbridge as gb

each_release = pytest.mark.parametrize(
    "folder", sorted(record.STORED.iterdir()), ids=lambda folder: folder.name
)


def each_stored(pattern):
    """The files of every release that could store such a thing."""
    paths = sorted(record.STORED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.name}")


BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def check_scaler(scaler):
    assert scaler.value == 16
    scaler.update(True)  # the third finite step in a row
    assert scaler.value == 64
    scaler.update(False)
    assert scaler.value == 16


def check_objects(found):
    leaf, constant = found["leaf"], found["constant"]
    assert (leaf.tolist(), leaf.grad.tolist(), leaf.dtype) == ([1, 2], [2, 4], np.float32)
    (leaf * 3).sum().backward()
    assert leaf.grad.tolist() == [5, 7]
    assert torch.equal(constant.data, torch.arange(3)) and not constant.requires_grad
    assert found["backend"] == gb.Backend("numpy", dtype="float16")
    assert found["bridge"] == record.objects()["bridge"]
    assert found["dtype"] == torch.bfloat16
    assert found["report"].bytes_copied == 8 and "float16" in repr(found["report"])
    scaler = found["scaler"]
    leaf.grad = None
    scaler.scale(leaf.sum()).backward()
    assert scaler.unscale([leaf]) and leaf.grad.tolist() == [1, 1]
    check_scaler(scaler)


@each_release
def test_its_pickles_open(folder):
    check_objects(pickle.loads((folder / "objects.pickle").read_bytes()))


def test_a_pickle_that_names_private_modules_opens_before_gradbridge_is_imported():
    folder = record.STORED / "9f27a4d"
    printed = run_python(f"""
        import pickle
        print(pickle.load(open({str(folder / "objects.pickle")!r}, "rb"))["scaler"].value)
    """)
    assert printed == "16.0\n"


@each_release
def test_its_saved_model_trains(folder):
    model = torch.load(folder / "model.pt", weights_only=False)
    out = model.bridge.into_target(model(torch.ones(2)))
    assert out.dtype == np.float16
    model.bridge.from_target(out * out).sum().backward()
    assert model.weight.grad.tolist() == [[16, 16]]


@each_release
def test_its_scaler_state_loads(folder):
    scaler = gb.amp.LossScaler()
    scaler.load_state_dict(json.loads((folder / "scaler.json").read_text()))
    check_scaler(scaler)


@each_stored("scaler_state.pickle")
def test_its_scaler_state_goes_on(path):
    state = pickle.loads(path.read_bytes())
    assert (state.value, state.update(True).value, state.update(False).value) == (16, 64, 4)


@each_stored("functions.pickle")
def test_its_functions_differentiate(path):
    found, x = pickle.loads(path.read_bytes()), np.array([1.0, 2.0], "float32")
    assert not found.pop("no_grad")(gb.tensor(x, requires_grad=True)).requires_grad
    close(found.pop("grad")(x), 2 * x), close(found.pop("jacobian")(x), 2 * x)
    close(found.pop("hessian")(x), 2 * np.eye(2))
    for function in [found.pop("value_and_grad"), *map(gb.value_and_grad, found.values())]:
        value, slopes = function(x)
        assert value == 5 and slopes.tolist() == [2, 4]


@each_stored("apply.pickle")
def test_its_wrapped_modules_give_torchs_gradients_and_statistics(path):
    torch.manual_seed(0)
    module, x = released_code.TorchNet(), record.batch()
    module(torch.tensor(x)).square().sum().backward()
    for apply, params, buffers in pickle.loads(path.read_bytes()):

        def loss(params, apply=apply, buffers=buffers):
            out, updated = apply(params, buffers, x)
            return (out**2).sum(), updated

        on_jax = isinstance(params["first.weight"], jax.Array)
        grads, updated = (jax.grad if on_jax else gb.grad)(loss, has_aux=True)(params)
        assert updated.keys() == buffers.keys()
        close(grads["first.weight"], module.first.weight.grad, 1e-4)
        close(updated["norm.running_var"], module.norm.running_var)


@each_stored("*_trained.pt")
def test_its_modules_train_as_they_did_and_their_state_dicts_load(path):
    kind, expected = path.stem.removesuffix("_trained"), torch.load(path)
    module = torch.load(path.with_stem(kind), weights_only=False)
    torch.testing.assert_close(record.trained(module), expected)
    assert copy.deepcopy(module).unwrap() is not None
    record.modules()[kind].load_state_dict(expected)


@each_release
def test_it_stored_no_bytecode_and_so_no_file_names(folder):
    assert [x.name for x in folder.iterdir() if b"_make_function" in x.read_bytes()] == []


def breaks(old, new):
    """Whether some call that fitted the old parameters means something else to the new ones."""
    if [name for name, _, _ in old if name != "self"] == ["args", "kwargs"]:
        return False  # a forwarder's signature promises nothing; its own released tests do
    by_name = {each[0]: each for each in new}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                return True
            continue
        now = new[position] if kind in BY_POSITION and position < len(new) else by_name.get(name)
        if now is None or (kind in BY_POSITION and now[1] not in BY_POSITION):
            return True
        if kind != "POSITIONAL_ONLY" and (now[0] != name or now[1] == "POSITIONAL_ONLY"):
            return True
        if default is not None and now[2] != default:
            return True

    def required(parameters):
        return sum(each[2] is None and not each[1].startswith("VAR_") for each in parameters)

    return required(new) > required(old)


@each_release
def test_its_names_and_signatures_hold(folder):
    broken = []
    for path, old in json.loads((folder / "names.json").read_text()).items():
        value = pkgutil.resolve_name(path)
        if old is not None and breaks(old, record.parameters(value)):
            broken.append(path)
    assert broken == []


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda y, /, axis=0, *, keep=False, more=1: 0, False),
        (lambda x, axis=0, keep=False: 0, False),
        (lambda x, /, axes=0, *, keep=False: 0, True),
        (lambda x, /, axis=1, *, keep=False: 0, True),
        (lambda x, /, *, axis=0, keep=False: 0, True),
        (lambda x, /, axis=0: 0, True),
        (lambda x, /, axis=0, *, keep=False, more: 0, True),
    ],
)
def test_a_changed_signature_is_noticed(new, broken):
    old = record.parameters(lambda x, /, axis=0, *, keep=False: 0)
    assert breaks(old, record.parameters(new)) is broken


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_todays_objects_survive_a_pickle(protocol):
    check_objects(pickle.loads(pickle.dumps(record.objects(), protocol)))
    check_objects(copy.deepcopy(record.objects()))


@pytest.mark.parametrize("name", ["leaf", "constant", "backend", "bridge", "scaler"])
def test_pickles_name_public_paths(name):
    opcodes = pickletools.genops(pickle.dumps(record.objects()[name], 2))
    named = [text for opcode, text, _ in opcodes if opcode.name == "GLOBAL"]
    ours = [text.replace(" ", ".") for text in named if text.startswith("gradbridge")]
    assert ours and set(ours) <= record.public_names().keys()
