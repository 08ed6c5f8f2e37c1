"""The tape. Its public names are exported by `gradbridge`."""

from gradbridge.autodiff import _backward as _backward
from gradbridge.autodiff import _numpy as _numpy
from gradbridge.autodiff import _ops as _ops
from gradbridge.autodiff import xp as xp
