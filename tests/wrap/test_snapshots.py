"""A snapshot notices any change within its reach, undoes it, and gives the objects as they were."""

import collections
import copy
import dataclasses
import functools
import gc
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbridge as gb
from gradbridge.adapters._calls.snapshots import Snapshot


class Plain:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


class Keyed(collections.OrderedDict):
    pass


def closure(item):
    def set_item(new):
        nonlocal item
        item = new

    return lambda new=None: item if new is None else set_item(new)


def by_index(make, key=0):
    return make, lambda x: x[key], lambda x, new: x.__setitem__(key, new)


def by_attribute(make):
    return make, lambda x: x.item, lambda x, new: setattr(x, "item", new)


# How to make a holder of one item, how to read the item, and how to replace it.
HOLDERS = [
    by_index(lambda item: [item]),
    by_index(lambda item: collections.deque([item], 3)),
    *(
        by_index(lambda item, cls=cls: cls(key=item), "key")
        for cls in (dict, Keyed, collections.UserDict)
    ),
    *map(by_attribute, (Plain, Slotted, lambda item: types.SimpleNamespace(item=item))),
    (closure, lambda x: x(), lambda x, new: x(new)),
    (lambda item: (item,), lambda x: x[0], None),
    (lambda item: Plain(item).get, lambda x: x(), None),
    (lambda item: functools.partial(lambda x: x, item), lambda x: x(), None),
    (lambda item: gb.wrap(lambda: item, "numpy"), lambda x: x(), None),
]
ENDS = {
    "number": (lambda: 1.0, None),
    "numpy": (lambda: np.ones(2), lambda x: x.fill(5)),
    "torch": (lambda: torch.ones(2), lambda x: x.data.fill_(5)),
    "tensor": (lambda: gb.tensor(np.ones(2)), lambda x: x.__setitem__(0, 5)),
}


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=5),
    st.sampled_from(list(ENDS)),
    st.data(),
)
def test_any_change_in_any_nesting(layers, end, data):
    def read(root, depth=None):
        return functools.reduce(lambda x, layer: layer[1](x), layers[:depth], root)

    def value(roots):
        found = read(roots[0])
        return float(found if type(found) is float else found.sum().item() / 2)

    def build(layers, item):
        return functools.reduce(lambda x, layer: layer[0](x), reversed(layers), item)

    make, edit = ENDS[end]
    root = build(layers, make())
    snapshot = Snapshot([root])
    assert snapshot.is_current() and snapshot.replay(lambda roots: roots[0], "f") is root
    depth = data.draw(st.integers(0, len(layers)))
    if depth == len(layers) and edit is not None:
        edit(read(root))
    elif depth < len(layers) and layers[depth][2] is not None:
        layers[depth][2](read(root, depth), build(layers[depth + 1 :], 5.0))
    else:
        return
    changed = value([root])
    assert changed != 1 and not snapshot.is_current()
    assert snapshot.replay(value, "f") == 1 and value([root]) == changed
    snapshot.roll_back("f")
    assert value([root]) == 1


def test_a_cycle_is_copied_as_a_cycle():
    owner = Plain([1])
    owner.parts = (owner, owner.get)
    snapshot = Snapshot([owner.parts])
    owner.item.append(2)
    twin, get = parts = snapshot.replay(lambda roots: roots[0], "f")
    assert twin.parts is parts and get() is twin.item == [1] and owner.item == [1, 2]


def test_an_object_that_must_not_be_copied_raises():
    class Owning(Plain):
        def __del__(self):
            pass

    snapshot = Snapshot([owner := Owning(1)])
    owner.item = 2
    with pytest.raises(gb.BridgeError, match="Owning that it can reach has changed"):
        snapshot.replay(copy.copy, "f")


def test_pythons_own_machinery_is_left_alone():
    event = threading.Event()
    snapshot = Snapshot([lambda: (event, gc, np.random)])
    event.set()
    assert snapshot.is_current()


def test_a_wrapped_method_does_not_keep_its_object_alive():
    class Model:
        @gb.wrap("jax")
        def square(self, x):
            return x * x

    model = Model()
    model.square(torch.ones(1, requires_grad=True)).backward()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_proxy_whose_module_is_a_property_can_be_reached():
    proxy = type("Proxy", (), {"__module__": property(lambda _: "elsewhere")})()
    snapshot = Snapshot([lambda: proxy])
    proxy.changed = True
    assert not snapshot.is_current()
