"""The array API namespace for Tensors, plus the activations."""

from gradbridge.autodiff._ops.core import *  # noqa: F403
