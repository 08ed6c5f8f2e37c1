"""The adapter for NVIDIA Warp. It plays the roles that any outside adapter can."""
