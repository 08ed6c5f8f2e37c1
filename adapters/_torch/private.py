"""Every private or experimental name of torch that we use, each bound at its first use.

Each context manager here is a `Block` or one of torch's C++ guards, which no Ctrl-C can leave half
entered. A generator would not do: an interrupt can leave it suspended, and when it is collected
later, it restores the thread's state of that earlier moment.
"""

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from gradbridge.adapters._calls.types import Spec
from gradbridge.adapters._contract.blocks import Block, Undo, enter
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.private import PrivateNames
from gradbridge.adapters._torch.types import Operator

F = TypeVar("F", bound=Callable[..., Any])

_FEATURES = {
    "moving a tensor": {
        "is_functorch_tensor": "torch._C._functorch.is_functorch_wrapped_tensor",
        "is_legacy_batched": "torch._C._functorch.is_legacy_batchedtensor",
        "is_zero_tensor": "torch.Tensor._is_zerotensor",
        "has_storage": "torch._C._has_storage",
        "any_autocast": "torch._C._is_any_autocast_enabled",
        "no_autocast": "torch._C._DisableAutocast",
        "version": "torch.Tensor._version.__get__",  # how often it was written in place
        "sparse_values": "torch.Tensor._values",  # of a COO tensor that need not be coalesced
        "sparse_indices": "torch.Tensor._indices",
        "_base": "torch.Tensor._base.__get__",
        "_jit_tracing": "torch._C._is_tracing",
        "_count_modes": "torch._C._len_torch_dispatch_stack",
        "_mode_at": "torch._C._get_dispatch_mode",
        "_PROXY": "torch._C._TorchDispatchModeKey.PROXY",
        "_forward_level": "torch.autograd.forward_ad._current_level",
        "_no_modes": "torch._C._DisableTorchDispatch",
        "_exclude_key": "torch._C._SetExcludeDispatchKeyGuard",
        "_VERSIONING": "torch._C.DispatchKey.ADInplaceOrView",
    },
    "a backward through a bridge": {
        "current_graph_task_id": "torch._C._current_graph_task_id",
        "graph_task_keeps_graph": "torch._C._autograd._get_current_graph_task_keep_graph",
        "queue_callback": "torch.autograd.Variable._execution_engine.queue_callback",
        "_eval_frame": "torch._C._dynamo.eval_frame",
    },
    "gb.checkpointing": {
        "TorchDispatchMode": "torch.utils._python_dispatch.TorchDispatchMode",
        "set_conjugated": "torch._C._set_conj",
        "set_negated": "torch._C._set_neg",
        "hooks_allowed": "torch._C._autograd._saved_tensors_hooks_is_enabled",
        "top_hooks": "torch._C._autograd._top_saved_tensors_default_hooks",
        "push_hooks": "torch._C._autograd._push_saved_tensors_default_hooks",
        "pop_hooks": "torch._C._autograd._pop_saved_tensors_default_hooks",
        "push_mode": "torch._C._push_on_torch_dispatch_stack",
        "pop_mode": "torch._C._pop_torch_dispatch_stack",
        "_mode_number": "torch._C._get_dispatch_stack_at",
        "_Operator": "torch._ops.OpOverload",
        "_is_dispatched": "torch._C._dispatch_has_kernel",
        "_has_kernel": "torch._C._dispatch_has_kernel_for_dispatch_key",
        "_included_keys": "torch._C._dispatch_tls_local_include_set",
        "_excluded_keys": "torch._C._dispatch_tls_local_exclude_set",
        "_exclude_keys": "torch._C._ExcludeDispatchKeyGuard",
        "bare_lazy_clone": "torch._lazy_clone",
        "is_copy_on_write": "torch._C._is_cow_tensor",
        "_force_keys": "torch._C._ForceDispatchKeyGuard",
        "_keys_of_caller": "torch._C._RestorePythonTLSSnapshot",
        "_Key": "torch._C.DispatchKey",
        "_KeySet": "torch._C.DispatchKeySet",
    },
    "gb.memory_budget": {
        "_global_pre_hooks": "torch.nn.modules.module._global_forward_pre_hooks",
        "_global_hooks": "torch.nn.modules.module._global_forward_hooks",
        "address": "torch._C._data_address",  # unlike `data_ptr`, it copies no shared memory
    },
    "gb.wrap": {
        "flattened": "torch._C._nn.flatten_dense_tensors",  # `cat` of each one's `flatten()`
        "copy_each": "torch._foreach_copy_",  # in one kernel, if all have one dtype and layout
        "AccumulateGrad": "torch._C._functions.AccumulateGrad",
        "_tensor_holders": "torch.Tensor._use_count",
        "_storage_holders": "torch._C._storage_Use_Count",
        "_storage_object": "torch.UntypedStorage._cdata.__get__",
        "CustomNode": "torch.autograd.function.BackwardCFunction",
        "_transforms_active": "torch._C._are_functorch_transforms_active",
        "_unwrap_if_dead": "torch._C._functorch.unwrap_if_dead",
        "forward_grad_enabled": "torch._C._is_fwd_grad_enabled",
        "_run_backward": "torch.autograd.graph._engine_run_backward",
        "FakeTensor": "torch._subclasses.fake_tensor.FakeTensor",
        "_FakeTensorMode": "torch._subclasses.fake_tensor.FakeTensorMode",
        "_count_function_modes": "torch._C._len_torch_function_stack",
        "_pop_function_mode": "torch._C._pop_torch_function_stack",
        "_transform_depth": "torch._C._functorch.get_dynamic_layer_stack_depth",
        "_end_transforms": "torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth",
        "_inference_mode": "torch._C._InferenceMode",
        "_transform_stack": "torch._C._functorch.get_interpreter_stack",
        "_FUNCTIONALIZE": "torch._C._functorch.TransformType.Functionalize",
        "_FAKE": "torch._C._TorchDispatchModeKey.FAKE",
    },
    "gb.wrap_module and gb.as_module": {
        "no_torch_function": "torch._C._disabled_torch_function_impl",
        "_Norm": "torch.nn.modules.batchnorm._NormBase",
        "_Loss": "torch.nn.modules.loss._Loss",
        "_Pruning": "torch.nn.utils.prune.BasePruningMethod",
        "_WeightNorm": "torch.nn.utils.weight_norm:WeightNorm",
        "_SpectralNorm": "torch.nn.utils.spectral_norm:SpectralNorm",
        "_Reentrant": "torch.utils.checkpoint.CheckpointFunction",
    },
    "gb.trace of a module": {
        "running_node": "torch._C._current_autograd_node",
        "next_sequence_number": "torch._C._autograd._get_sequence_nr",
    },
    "running under torch.compile": {
        "pytree": "torch.utils._pytree",
        "_export_modes": "torch._ops.mode_stack_state_for_pre_dispatch",
        "_pop_export_mode": "torch._ops._pop_mode_from_pre_dispatch",
        "_push_any_mode": "torch.utils._python_dispatch._push_mode",
        "nonstrict_trace": "torch._dynamo.nonstrict_trace",  # puts a function in the graph unread
        "_translator": "torch._dynamo.symbolic_convert.tls",
        "current_compile": "torch._guards.CompileContext.try_get",
        "graph_break": "torch._dynamo.graph_break",
        "hide_from_dynamo": "torch._dynamo.trace_rules.add",  # a module, or a whole package
    },
}
NAMES = PrivateNames(__name__, "torch", "2.11 to 2.16", _FEATURES)
__getattr__ = NAMES.bind
_own = sys.modules[__name__]  # a bare global would not be bound on demand


def checkpoint_frames() -> tuple[int, int]:
    """Count torch.utils.checkpoint's open frames: recorded reentrant forwards, and others."""
    reentrant = others = 0
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            if frame.f_code.co_qualname == "CheckpointFunction.forward":
                reentrant += bool(frame.f_locals["ctx"].next_functions)
            else:
                others += 1
        frame = frame.f_back
    return reentrant, others


def open_checkpoints() -> list[object]:
    """For each checkpointed function that is running, the object that will run it again.

    If backward is running it again already, that run's frame stands in the object's place.
    """
    found = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            if frame.f_code.co_qualname == "CheckpointFunction.forward":
                found.append(frame.f_locals["ctx"])
            elif (steps := frame.f_locals.get("gen")) is not None:
                found.append(steps.gi_frame.f_locals["new_frame"])
            elif frame.f_code.co_name in ("backward", "unpack_hook"):
                found.append(frame)
        frame = frame.f_back
    return found


def rerun_attribute(checkpoint: object) -> str:
    """The attribute in which such an object holds the function that backward will call."""
    return "run_function" if hasattr(checkpoint, "run_function") else "recompute_fn"


def is_tracing() -> bool:
    """Whether torch.jit.trace or make_fx is recording this thread's ops as a program."""
    has_modes = _own._count_modes() > 0  # which is far quicker to ask
    return _own._jit_tracing() or (has_modes and _own._mode_at(_own._PROXY) is not None)


def making_program() -> bool:
    """Whether a compiler or a tracer is recording this call."""
    return _own._jit_tracing() or (_own._count_modes() > 0 and (faking() or is_tracing()))


def waited_for(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a collective that may still be running, as a DTensor's `to_local()` can be."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ()))
    return tensor.trigger_wait() if is_pending else tensor


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if (found := _own._base(tensor)) is None else found


def _in_forward_mode() -> bool:
    try:
        return forward_ad._current_level >= 0  # it changes, so it cannot be bound
    except AttributeError:
        return _own._forward_level  # which raises with the remedy


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether forward-mode autograd is carrying a tangent beside the tensor."""
    return _in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()` that shares the version counter even inside a dispatch mode."""
    with _own._exclude_key(_own._VERSIONING, False):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return tensor.detach()
        with _own._no_modes():  # several times faster under one
            return tensor.detach()


def count_holders(tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[int, int]:
    """How many references torch's C++ has to a tensor, and to its storage."""
    return _own._tensor_holders(tensor), _own._storage_holders(_own._storage_object(storage))


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the tensor's memory until either is written."""
    with unobserved():
        return _own.bare_lazy_clone(tensor)


def unobserved() -> AbstractContextManager[None]:
    """A block whose ops no mode, autocast or graph takes part in."""
    return _own._exclude_keys(_observers())


@functools.cache
def _observers() -> Any:
    autograd = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"
    return _key_set(("Python", "PythonTLSSnapshot", *autograd, *_AUTOCASTS))


def _key_set(names: Iterable[str]) -> Any:
    keys = (getattr(_own._Key, name) for name in names)
    return functools.reduce(_own._KeySet.add, keys, _own._KeySet(_own._Key.Undefined))


def modes() -> list[object]:
    """This thread's dispatch modes, from the outermost."""
    return [_own._mode_number(index) for index in range(_own._count_modes())]


def set_modes(wanted: Sequence[object]) -> None:
    """Replace this thread's dispatch modes."""
    for _ in range(_own._count_modes()):
        _own.pop_mode(None)
    for mode in wanted:
        _own.push_mode(mode)


def no_tracing() -> Block[None]:
    """A block without the dispatch modes by which torch.compile and torch.export trace."""
    return Block(_suspend_modes)


@NAMES.needed_by("running under torch.compile")
def _suspend_modes(undo: Undo) -> None:
    stack = _own._export_modes()  # torch.export keeps its modes on a stack of its own
    exporting = [x for x in (stack.get(0), stack.get(1), stack._schema_check_mode) if x is not None]
    undo += functools.partial(_set_export_modes, exporting), functools.partial(set_modes, modes())
    _set_export_modes([])
    set_modes([])


def _set_export_modes(wanted: Sequence[object]) -> None:
    for _ in range(_own._export_modes().count()):
        _own._pop_export_mode()
    for mode in wanted:
        _own._push_any_mode(mode)


def light_dispatch_mode() -> type:
    """A base class for a dispatch mode that ignores compiled code and has no per-op wrapper.

    A subclass must mark its own methods `never_compiled`.
    """

    class LightDispatchMode(_own.TorchDispatchMode):  # type: ignore[name-defined]
        supports_higher_order_operators = True
        ignore_compile_internals = classmethod(lambda _: True)  # or torch.compile runs eagerly
        _should_skip_dynamo = classmethod(lambda _: False)

    return LightDispatchMode


@NAMES.needed_by("a backward through a bridge")
def never_compiled(function: F) -> F:
    """`torch.compiler.disable` without a wrapper, which would cost as much as a small kernel.

    After a graph break, the compiler starts on each new frame, even on those that torch's engine
    calls. So whatever runs another library's code from a backward needs this.
    """
    skip = _own._eval_frame._FrameAction.SKIP
    strategy = _own._eval_frame._FrameExecStrategy(skip, skip)  # this frame, and all that it calls
    _own._eval_frame.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True
    return function


def bare(op: Operator) -> Operator:
    """An operator without its layer of Python."""
    return op._op if type(op) is _own._Operator else op


def saver(frame: FrameType) -> tuple[bool, type | None, Sequence[object]]:
    """Who is saving a tensor, given the frame that called the pack hook.

    Returns whether it is torch.utils.checkpoint. For a compiled function, it also returns the
    `autograd.Function` and its inputs, and otherwise None and `()`.
    """
    module, function = frame.f_globals.get("__name__"), None
    if module == "torch.autograd.function":
        function = frame.f_locals["cls"]
    elif module == "torch._functorch._aot_autograd.utils":  # newer `apply`s have no frame
        function = getattr(frame.f_locals.get("f"), "__self__", None)
    if function is not None:
        module = function.__module__
        if module.startswith("torch._functorch._aot_autograd"):
            return False, function, frame.f_locals["args"]
    return module == "torch.utils.checkpoint", None, ()


@NAMES.needed_by("gb.checkpointing")
def backward_graph(function: Any) -> tuple[list[Any], list[Any]]:
    """The FX nodes of a compiled function's backward, and those for its saved tensors, in order."""
    if (info := function._lazy_backward_info) is None:
        return [], []
    module = info.bw_module_fn() if hasattr(info, "bw_module_fn") else info.bw_module  # if cached
    inputs = module.graph.find_nodes(op="placeholder")
    return list(module.graph.nodes), inputs[function.num_symints_saved_for_bw :]


def reinterpret(tensor: torch.Tensor, dtype: torch.dtype, *geometry: object) -> torch.Tensor:
    """Any view (offset, shape, strides) of the tensor's storage, sharing its version counter."""
    with _own._no_modes():
        view = alias(tensor)
        view.data = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), *geometry)
    return view


@NAMES.needed_by("gb.checkpointing")
def arguments(op: Operator) -> list[tuple[int, str, bool]] | None:
    """For each argument of an operator: its position, its name, and whether it is written."""
    if not (isinstance(op, _own._Operator) and _own._is_dispatched(op.name())):
        return None
    return [(index, each.name, each.is_write) for index, each in enumerate(op._schema.arguments)]


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors in which a sparse tensor or a wrapper subclass keeps its values."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [each for each in inner if isinstance(each, torch.Tensor)]
    if tensor.is_sparse:
        return [tensor._values()]
    return [tensor.values()] if "sparse" in str(tensor.layout) else []


def gathered_by_fsdp() -> Iterator[torch.Tensor]:
    """The buffers in which `fully_shard` holds whole parameters at this moment."""
    with NAMES.needed_by("parameters under fully_shard"):
        registry = sys.modules.get("torch.distributed._composable_state")
        states = registry and registry._module_state_mapping
        for reference in list(states.values()) if states else ():
            state = reference()
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
                if group is not None and group.is_unsharded:
                    for parameter in group.fsdp_params:
                        yield from parameter.all_gather_outputs
                        yield from getattr(parameter, "_unsharded_inner_tensors", ())


def flattened_by_fsdp(tensor: torch.Tensor) -> bool:
    """Whether the tensor is part of a flat parameter of the older FullyShardedDataParallel."""
    return getattr(base(tensor), "_fsdp_flattened", False)


@NAMES.needed_by("gb.memory_budget")
def entry_point(module: torch.nn.Module) -> str:
    """The attribute through which a module's calls pass before they reach any compiled code."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether torch.compile or TorchScript runs the module, with all of its submodules."""
    forward = getattr(module, entry_point(module), None)
    by_dynamo = hasattr(forward, "_torchdynamo_orig_callable")
    return isinstance(module, torch.jit.ScriptModule) or (
        by_dynamo and not getattr(forward, "_torchdynamo_disable", False)
    )


_LAZY_VIEWS = ("Conjugate", "Negative", "ZeroTensor")
_AUTOCASTS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS")


@NAMES.needed_by("gb.checkpointing")
def kernel_features(op: Operator, *, versions: bool, autocast_as: str | None) -> Callable[[], Any]:
    """A maker of contexts that give a kernel back what torch switches off under a dispatch mode.

    Kernels call other operators, and count on those to honour lazy conjugation.

    Args:
        versions: The inner operators must also bump versions, unless `op` does so itself.
        autocast_as: If given, they must also autocast, unless the operator of this name has a rule
            for autocast.
    """
    versions = versions and not _own._has_kernel(op.name(), _own._VERSIONING)
    always = _key_set([*_LAZY_VIEWS, *["ADInplaceOrView"] * versions])
    if autocast_as is None:
        return lambda: _own._force_keys(_own._included_keys(), _own._excluded_keys() - always)
    autocasts = _key_set(
        name for name in _AUTOCASTS if not _own._has_kernel(autocast_as, getattr(_own._Key, name))
    )

    def with_autocast() -> Any:
        with _own._keys_of_caller():
            enabled = autocasts - _own._excluded_keys()
        return _own._force_keys(_own._included_keys(), _own._excluded_keys() - always - enabled)

    return with_autocast


# For `wrap`


def transforming() -> bool:
    """Whether a `torch.func` transformation, or a level of forward mode, is open."""
    return _own._transforms_active() or _in_forward_mode()


def contained(block: AbstractContextManager[object]) -> Block[None]:
    """Wrap one of torch's context managers, so that no Ctrl-C can leave it half entered or left."""

    def start(undo: Undo) -> None:
        state = modes(), _own._count_function_modes(), _own._transform_depth(), _in_forward_mode()
        undo.append(functools.partial(_restore_thread, *state, torch.is_grad_enabled()))
        enter(block, undo)

    return Block(start)


def plain_thread() -> Block[None]:
    """A block with grad mode on, and without inference mode or autocast."""

    def start(undo: Undo) -> None:
        enter(_own._inference_mode(False), undo)  # which also turns grad mode on
        enter(_own.no_autocast(), undo)

    return Block(start)


def dual_level() -> Block[None]:
    """The one level of forward mode, which torch counts twice: in C++, and then in Python.

    A Ctrl-C can fall between the two, so leaving it resets each count whatever the other says.
    """
    forward_ad = torch.autograd.forward_ad

    def leave() -> None:
        forward_ad._current_level = 0
        with contextlib.suppress(RuntimeError):  # C++ is outside the level
            forward_ad.exit_dual_level()
        forward_ad._current_level = -1

    def start(undo: Undo) -> None:
        undo.append(leave)
        forward_ad.enter_dual_level()

    return Block(start)


def _restore_thread(
    dispatch_modes: list[object], function_modes: int, depth: int, was_dual: bool, grad: bool
) -> None:
    if modes() != dispatch_modes:
        set_modes(dispatch_modes)
    while _own._count_function_modes() > function_modes:
        _own._pop_function_mode()
    _own._end_transforms(depth)
    if _in_forward_mode() and not was_dual:
        forward_ad.exit_dual_level()
    torch.set_grad_enabled(grad)


@NAMES.needed_by("running under torch.compile")
def pending_writes() -> tuple[set[int], set[str], list[torch.Tensor]]:
    """What the code that dynamo is reading has changed so far. It will do so only after its graph.

    Returns the ids of objects, the names of globals, and the tensors that were written in place.
    """
    translator = getattr(_own._translator, "current_tx", None)
    if translator is None or translator.output.should_exit:  # its backend is tracing the graph
        return set(), set(), []
    effects, names = translator.output.side_effects, set(translator.symbolic_globals)
    changed = {key for key, each in effects.id_to_variable.items() if effects.is_modified(each)}
    for each in effects.keepalive:
        if id(each) in changed and isinstance(each, ModuleType):
            names.update(effects.store_attr_mutations.get(effects.id_to_variable[id(each)], ()))
    arguments = (x for x in translator.output.graphargs if x.fake_tensor is not None)
    written = [
        x.example for x in arguments if _own.version(x.fake_tensor) != _version_of(x.example)
    ]
    return changed, names, written


def _version_of(example: object) -> int:
    return _own.version(example) if isinstance(example, torch.Tensor) else 0


@NAMES.needed_by("gb.wrap")
def refuse_functionalize(name: str) -> None:
    """torch has no rule for an `autograd.Function` there, and would only say "NYI"."""
    if any(each.key() == _own._FUNCTIONALIZE for each in _own._transform_stack() or ()):
        raise BridgeRuntimeError(
            f"torch.func.functionalize cannot take {name}, which has a custom gradient. Call it "
            "outside the functionalized part, or use torch.compile or torch.export."
        )


def plain_apply(function: object) -> Any:
    """`apply` of an `autograd.Function`, without its provisions for `torch.func`."""
    return super(torch.autograd.Function, function).apply


def unwrap_if_dead(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without the wrappers of `torch.func` transformations that have ended."""
    while (inner := _own._unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def gradients(roots: Any, seeds: Any, inputs: Any, retain: bool, create: bool) -> Any:
    """`torch.autograd.grad` with `allow_unused`, without its checks of the arguments in Python."""
    return _own._run_backward(
        tuple(roots), tuple(seeds), retain, create, tuple(inputs), True, accumulate_grad=False
    )


def is_poisoned(tensor: torch.Tensor) -> bool:
    """Whether the tensor came out of a backward that is marked `once_differentiable`."""
    return tensor.grad_fn is not None and tensor.grad_fn.name() == "torch::autograd::Error"


@NAMES.needed_by("gb.wrap")
def same_but_for_generator(op: Operator, other: Operator) -> bool:
    """Whether two overloads take the same names and types, leaving `generator` aside."""
    first, second = (
        [(x.name, str(x.real_type)) for x in each._schema.arguments if x.name != "generator"]
        for each in (op, other)
    )
    return first == second


FAKE_TENSOR_LOG = logging.getLogger("torch._subclasses.fake_tensor")


def fake_tensors(specs: Sequence[Spec], native_dtype: Callable[[str], Any]) -> list[torch.Tensor]:
    """Tensors without values. Their mode is not entered, so what a function caches stays real."""
    mode = _own._FakeTensorMode(allow_non_fake_inputs=True)
    with unobserved():
        metas = [torch.empty(x.shape, dtype=native_dtype(x.dtype), device="meta") for x in specs]
    places = (torch.device(spec.device) for spec in specs)
    return list(map(functools.partial(_own.FakeTensor, mode), metas, places))


MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")  # a module's tables of hooks, by their ids
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")
ENTRY_POINTS = ("forward", "_compiled_call_impl")  # the attributes that `entry_point` can give


def global_module_hooks() -> tuple[object, object]:
    """The tables of the hooks that run around the forward of every module."""
    return _own._global_pre_hooks, _own._global_hooks


def buffers_without_gradient(module: torch.nn.Module) -> tuple[str, ...]:
    """The buffers that the module hands to an op which refuses to be differentiated for them."""
    if isinstance(module, _own._Norm):
        return "running_mean", "running_var"
    return ("weight", "pos_weight") if type(module).__module__ == _own._Loss.__module__ else ()


def submodule(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """What `getattr` gives, for a tenth of the time that `Module.__getattr__` takes."""
    return module._modules[name]


def assert_async(condition: torch.Tensor, message: str) -> None:
    """A check that a compiled graph can hold."""
    torch._assert_async(condition, message)


def tensor_of(module: torch.nn.Module, name: str) -> torch.Tensor:
    """A fast `getattr` for a parameter, which pruning may have turned into a plain attribute."""
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found


def count_hooks(module: torch.nn.Module) -> int:
    """How many hooks a call of the module runs. A `forward` that was put on it counts as one."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    backward = len(module._backward_pre_hooks) + len(module._backward_hooks)
    return forward + backward + ("forward" in module.__dict__)


def recomputing_hooks(module: torch.nn.Module) -> dict[str, Callable[..., None]]:
    """torch's own hooks that compute a weight anew before each forward, by that weight's name."""
    found = {}
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _own._Pruning):
            found[hook._tensor_name] = hook
        elif isinstance(hook, _own._WeightNorm | _own._SpectralNorm):
            found[hook.name] = hook
    return found


def in_reentrant_checkpoint() -> bool:
    """Whether the forward of a reentrant checkpoint is running, recorded or not."""
    if _own.forward_grad_enabled():  # which the forward of a custom Function switches off
        return False
    code = _own._Reentrant.forward.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


@NAMES.needed_by("gb.wrap_module")
def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def faking() -> bool:
    """Whether a compiler is tracing this code on tensors without values."""
    return _own._count_modes() > 0 and _own._mode_at(_own._FAKE) is not None


@NAMES.needed_by("running under torch.compile")
def size_hint(size: Any) -> int:
    """The present value of a symbolic size, without tying the compiled code to it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


@NAMES.needed_by("gb.trace of a module")
def sequence_number(node: Any) -> int:
    """A number that grows with each node that a thread makes."""
    return node._sequence_nr()
