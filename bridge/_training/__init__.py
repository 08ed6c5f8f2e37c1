"""What a training step needs: the loss scaler, and averaging over ranks."""
