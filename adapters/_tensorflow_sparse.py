"""TensorFlow's `SparseTensor`."""

import types

import tensorflow as tf

from gradbridge.adapters._arrays import sparse_formats
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.sparse import SparseKind, SparseLayout, SparseParts

# The array API functions that `sparse_formats` calls, as ops that `tf.function` can trace.
_XP = types.SimpleNamespace(
    arange=lambda count, dtype, device: tf.range(count, dtype=dtype),
    astype=tf.cast,
    broadcast_to=tf.broadcast_to,
    reshape=tf.reshape,
    searchsorted=tf.searchsorted,
)


class TensorFlowSparse(SparseKind):
    shares_classes = True

    def owns(self, value: object) -> bool:
        return isinstance(value, tf.SparseTensor)

    def take_apart(self, array: tf.SparseTensor) -> SparseParts:
        if not array.shape.is_fully_defined():
            raise BridgeValueError(
                f"A SparseTensor of shape {array.shape} cannot cross, since that is not fully "
                "known. Give tf.function a tf.SparseTensorSpec with the whole shape."
            )
        layout = SparseLayout("coo", tuple(array.shape), index_axis=-1)
        return SparseParts(layout, array.values, [array.indices])

    def build(self, parts: SparseParts) -> tf.SparseTensor:
        layout, values, indices = parts
        if layout.index_axis == -1 and not layout.is_padded:  # as it was in TensorFlow
            return tf.SparseTensor(tf.cast(indices[0], tf.int64), values, layout.shape)
        found, shape = sparse_formats.coordinates(parts, _XP, tf.int64)
        values, found = sparse_formats.without_padding(parts, tf.reshape(values, shape), found)
        # Most of TensorFlow's ops need the entries in row-major order, with no place twice.
        is_ordered = (
            layout.is_canonical and layout.format in ("coo", "csr") and not layout.is_padded
        )
        if is_ordered or (tf.executing_eagerly() and sparse_formats.is_increasing(found)):
            return tf.SparseTensor(tf.stack(found, -1), values, layout.shape)
        layout.check_may_copy("unsorted or repeated indices")
        keys = sparse_formats.linear_keys(found, layout.shape)
        order = tf.argsort(keys)
        keys, places = tf.unique(tf.gather(keys, order), tf.int64)
        values = tf.math.unsorted_segment_sum(tf.gather(values, order), places, tf.size(keys))
        stacked = tf.transpose(tf.unravel_index(keys, tf.constant(layout.shape, tf.int64)))
        return tf.SparseTensor(stacked, values, layout.shape)
