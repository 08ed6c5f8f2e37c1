"""Mixed precision: one autocast for every library, and one loss scaler for every kind of leaf."""

from gradbridge._training.scaler import LossScaler
from gradbridge._training.scaler_state import ScalerState
from gradbridge.autodiff._modes import autocast

__all__ = ["LossScaler", "ScalerState", "autocast"]
