"""Keras's variables. Keras has no arrays of its own: a variable holds one of its backend's."""

import sys

from gradbridge.adapters._contract import registry


def held_array(value: object) -> object:
    """The array that a variable holds here and now, or any other object as it is.

    Inside a training step that is the array which the backend is differentiating. A variable that
    its backend's adapter takes for an array, as TensorFlow's does, stays.
    """
    variable = getattr(sys.modules.get("keras"), "Variable", ())
    is_variable = isinstance(value, variable) and registry.adapter_of(value) is None
    return value.value if is_variable else value  # type: ignore[attr-defined]
