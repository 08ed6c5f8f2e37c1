"""The adapter for NVIDIA Warp. It uses only the public adapter interface."""
