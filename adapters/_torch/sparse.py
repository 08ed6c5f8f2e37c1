"""torch's sparse tensors: COO, CSR, CSC and BSR."""

import operator
import types
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from gradbridge.adapters._arrays import sparse_formats
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.sparse import SparseKind, SparseLayout, SparseParts
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.types import Context

_LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
}
# The array API functions that `sparse_formats` calls.
_XP = types.SimpleNamespace(
    arange=torch.arange,
    astype=torch.Tensor.to,
    broadcast_to=torch.broadcast_to,
    reshape=torch.reshape,
    searchsorted=torch.searchsorted,
)
_FORMATS = {layout: name for name, layout in _LAYOUTS.items()}


class TorchSparse(SparseKind):
    shares_classes = True

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.layout in _FORMATS

    def owns_any(self, arrays: Iterable[object]) -> bool:
        return not _FORMATS.keys().isdisjoint(map(operator.attrgetter("layout"), arrays))

    def take_apart(self, array: torch.Tensor) -> SparseParts:
        _refuse_traced(array)
        format, dense = _FORMATS[array.layout], array.dense_dim()
        if array.is_meta or not array.sparse_dim():
            raise BridgeTypeError(
                "A sparse tensor on the meta device, or with no sparse axis, has no entries to "
                "move. Materialise it, or call to_dense()."
            )
        batch = array.ndim - array.sparse_dim() - dense
        layout = SparseLayout(
            format, tuple(array.shape), batch, dense, is_sorted=True, is_unique=True
        )
        if format != "coo":
            by_column = format == "csc"
            starts = array.ccol_indices() if by_column else array.crow_indices()
            minor = array.row_indices() if by_column else array.col_indices()
            values = (
                _ValuesOf.apply(array, layout, starts, minor)
                if _is_recording(array)
                else array.values()
            )
            return SparseParts(layout, values, [starts, minor])
        layout = layout._replace(index_axis=0)
        if array.is_coalesced() or _is_recording(array):
            array = array.coalesce()  # only a coalesced tensor's values have a gradient
            return SparseParts(layout, array.values(), [array.indices()])
        values, indices = private.sparse_values(array), private.sparse_indices(array)
        return SparseParts(layout._replace(is_sorted=False, is_unique=False), values, [indices])

    def build(self, parts: SparseParts) -> torch.Tensor:
        _refuse_traced(parts.values)
        layout, values, indices = parts
        if layout.format == "coo" or (layout.batch_axes and not _is_canonical(parts)):
            layout, values, indices = _as_coo(parts)
        elif not _is_canonical(parts):
            layout, values, indices = _made_canonical(parts)
        elif {each.dtype for each in indices} not in ({torch.int32}, {torch.int64}):
            indices = [each.long() for each in indices]
        # NumPy gives an empty array strides of 0, which torch 2.11 refuses.
        indices = [x.contiguous() if x.numel() else x.new_empty(x.shape) for x in indices]
        if _is_recording(values):
            return _FromValues.apply(values, layout, *indices)
        return _assembled(layout, values, indices)


def _is_recording(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _refuse_traced(tensor: torch.Tensor) -> None:
    """Raise at a fake tensor, which would claim to have no entries, or one of `torch.func`.

    A trial on fake tensors that fails is repeated on stand-in values.
    """
    is_fake = type(tensor) is not torch.Tensor and isinstance(tensor, private.FakeTensor)
    if is_fake or private.is_functorch_tensor(tensor):
        raise BridgeTypeError(
            "torch cannot trace a sparse tensor, as torch.func and torch.compile would have to. "
            "Pass or return the stored values, and build the matrix in the wrapped function."
        )


def _assembled(
    layout: SparseLayout, values: torch.Tensor, indices: Sequence[torch.Tensor]
) -> torch.Tensor:
    if not values.is_contiguous():
        layout.check_may_copy("values that are not contiguous")
    values, shape = values.contiguous(), layout.shape
    if layout.format == "coo":
        return torch.sparse_coo_tensor(
            indices[0], values, shape, check_invariants=False, is_coalesced=layout.is_canonical
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* support is in beta")
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, shape, layout=_LAYOUTS[layout.format],
            check_invariants=False,
        )  # fmt: skip


def _as_coo(parts: SparseParts) -> SparseParts:
    layout, values, indices = parts
    is_sorted = layout.is_sorted and layout.format == "coo"
    if layout.index_axis == 0:
        return SparseParts(layout, values, [indices[0].long()])
    if layout.index_axis is None and layout.format == "coo" and values.is_cpu:
        # NumPy stacks and widens them in one pass, in half of torch's time.
        stacked = torch.from_numpy(np.array([each.numpy() for each in indices], np.int64))
    else:
        found, shape = _coordinates(parts)
        values, found = sparse_formats.without_padding(parts, values.reshape(shape), found)
        stacked, is_sorted = torch.stack(found), sparse_formats.is_increasing(found)
        layout = layout._replace(is_unique=is_sorted)
    layout = layout._replace(format="coo", batch_axes=0, index_axis=0, is_sorted=is_sorted)
    return SparseParts(layout, values, [stacked])


def _coordinates(parts: SparseParts) -> tuple[list[torch.Tensor], tuple[int, ...]]:
    device = parts.values.device
    return sparse_formats.coordinates(parts, _XP, torch.int64, device, keeps_dense_axes=True)


def _is_canonical(parts: SparseParts) -> bool:
    """Whether a compressed array has sorted, distinct entries, which torch's kernels rely on."""
    layout, values, (starts, minor) = parts
    count, batch = minor.shape[-1], layout.shape[: layout.batch_axes]
    if minor.shape[:-1] != batch or values.shape[: len(batch)] != batch:
        return False
    if layout.is_padded and minor.numel():
        low, high = torch.aminmax(minor)
        if low < 0 or high >= layout.minor_size or (starts[..., -1] != count).any():
            return False
    if layout.is_canonical:
        return True
    rises = torch.ones((*batch, count + 1), dtype=torch.bool, device=minor.device)
    rises[..., 1:count] = minor[..., 1:] > minor[..., :-1]
    return bool(rises.scatter_(-1, starts.long(), True).all())


def _made_canonical(parts: SparseParts) -> SparseParts:
    """A compressed matrix with its entries sorted, its duplicates summed and no padding."""
    layout, values, (starts, _) = parts
    layout.check_may_copy("unsorted or repeated indices, or padding")
    found = sparse_formats.entry_indices(parts, _XP, torch.int64, values.device)
    values, found = sparse_formats.without_padding(parts, values, found)
    step, rows = -1 if layout.format == "csc" else 1, len(starts) - 1
    width = max(layout.minor_size, 1)
    keys = sparse_formats.linear_keys(found[::step], (rows, width))
    keys, places = torch.unique(keys, return_inverse=True)
    values = values.new_zeros((len(keys), *values.shape[1:])).index_add(0, places, values)
    starts = torch.searchsorted(keys, torch.arange(rows + 1, device=keys.device) * width)
    return SparseParts(layout, values, [starts, keys % width])


class _FromValues(torch.autograd.Function):
    """A sparse tensor of tracked values. torch's own constructors make the gradient dense."""

    @staticmethod
    def forward(
        ctx: Context, values: torch.Tensor, layout: SparseLayout, *indices: torch.Tensor
    ) -> torch.Tensor:
        ctx.layout, ctx.stored = layout._replace(is_padded=False), values.shape
        ctx.save_for_backward(*indices)
        return _assembled(layout, values.detach(), indices)

    @staticmethod
    def backward(ctx: Context, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        indices = ctx.saved_tensors
        own = SparseParts(ctx.layout, indices[0].new_empty(()).expand(ctx.stored), indices)
        return _at_entries(grad, own).reshape(ctx.stored), None, *[None] * len(indices)


class _ValuesOf(torch.autograd.Function):
    """A compressed tensor's values. The gradient of torch's `values()` has no gradient itself."""

    @staticmethod
    def forward(
        ctx: Context, array: torch.Tensor, layout: SparseLayout, *indices: torch.Tensor
    ) -> torch.Tensor:
        ctx.layout, ctx.indices = layout, [each.detach() for each in indices]
        return array.detach().values().detach()

    @staticmethod
    def backward(ctx: Context, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _FromValues.apply(grad, ctx.layout, *ctx.indices), None, None, None


def _at_entries(grad: torch.Tensor, own: SparseParts) -> torch.Tensor:
    """What a dense or sparse gradient holds at the place of each of `own`'s entries."""
    if grad.layout is torch.strided:
        return grad[tuple(_coordinates(own)[0])]
    if grad.layout not in _FORMATS:
        grad = grad.to_sparse()
    given = TorchSparse().take_apart(grad.coalesce() if grad.is_sparse else grad)
    alike = given.layout.format == own.layout.format and given.values.shape == own.values.shape
    if alike and all(map(torch.equal, given.indices, own.indices)):
        return given.values
    wanted, stored = (
        sparse_formats.linear_keys(
            sparse_formats.coordinates(each, _XP, torch.int64, grad.device)[0], own.layout.shape
        )
        for each in (own, given)
    )
    stored, order = stored.sort()
    # An entry that the gradient lacks finds the zero that is put at the end.
    values = torch.cat([given.values.reshape(-1)[order], given.values.new_zeros(1)])
    at = torch.searchsorted(stored, wanted)
    is_there = torch.cat([stored, stored.new_full((1,), -1)])[at] == wanted
    return values[torch.where(is_there, at, len(stored))]
