"""What `gb.differentiable` does with the code of each module."""

import enum
import functools
import os
import sys
import sysconfig

from gradbridge.adapters._contract import registry


class Treatment(enum.Enum):
    """How calls into a module run. `calls.BY_TREATMENT` has the code for each."""

    FOLLOWED = enum.auto()  # its Python runs rewritten, and its compiled code is `OPAQUE`
    NUMPY = enum.auto()
    SCIPY = enum.auto()
    CUPY = enum.auto()
    NUMBA = enum.auto()
    PANDAS = enum.auto()  # its compiled part
    GRADBRIDGE = enum.auto()
    PLOTS = enum.auto()  # it gets plain values
    PASS_THROUGH = enum.auto()  # it only moves references or makes text, so it needs no check
    SCHEDULER = enum.auto()  # the same, but it runs the functions that it is given
    OPAQUE = enum.auto()  # it runs behind `boundary.call_unfollowed`


_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MODULES = {
    Treatment.FOLLOWED: """
        collections contextlib copy copyreg dataclasses functools heapq numbers operator statistics
        types numpy.lib._polynomial_impl numpy.lib.mixins numpy.ma numpy.matrixlib numpy.polynomial
    """,
    Treatment.NUMPY: "numpy",
    Treatment.SCIPY: "scipy",
    Treatment.NUMBA: "numba",
    Treatment.PANDAS: "pandas._libs",
    Treatment.GRADBRIDGE: "gradbridge",
    Treatment.PLOTS: "matplotlib",
    Treatment.PASS_THROUGH: """
        _abc _bisect _collections _contextvars _heapq _queue _thread _warnings _weakref _weakrefset
        abc enum gc importlib inspect itertools logging os pathlib posix pprint queue re string sys
        textwrap time traceback typing warnings weakref
    """,
    Treatment.SCHEDULER: "asyncio concurrent.futures._base concurrent.futures.thread threading",
    Treatment.OPAQUE: " ".join(registry.BUILT_IN.keys() - {"cupy"}),
    Treatment.CUPY: "cupy cupyx",
}
_BY_MODULE = {name: each for each, names in _MODULES.items() for name in names.split()}


@functools.cache
def treatment(module: object) -> Treatment:
    """The treatment of the module of this name, or of its nearest package that has one."""
    name = str(module)
    if (package := name.partition(".")[0]) in sys.stdlib_module_names:
        file = getattr(sys.modules.get(package), "__file__", None)
        if file is not None and not file.startswith(_STANDARD):
            return Treatment.FOLLOWED  # a user's module with the same name
    while name:
        if name in _BY_MODULE:
            return _BY_MODULE[name]
        name = name.rpartition(".")[0]
    return Treatment.OPAQUE if package in sys.stdlib_module_names else Treatment.FOLLOWED


@functools.cache
def is_user_module(module: object) -> bool:
    """Whether the module is the user's or an installed package's, and may keep arrays anywhere."""
    package = str(module).partition(".")[0]
    is_standard = (
        package in sys.stdlib_module_names and treatment(package) is not Treatment.FOLLOWED
    )
    is_standard |= _BY_MODULE.get(package) is Treatment.FOLLOWED
    return treatment(module) is Treatment.FOLLOWED and package != "numpy" and not is_standard


def module_of(thing: object) -> str:
    """The module whose code a function or a class has, or else that of an object's class."""
    # A package may give its functions a public `__module__`, but their globals tell the truth.
    if hasattr(type(thing), "__globals__"):
        return str(thing.__globals__.get("__name__"))  # type: ignore[attr-defined]
    module = getattr(thing, "__module__", None) if callable(thing) else None
    return module if isinstance(module, str) else str(type(thing).__module__)
