"""The adapter for NVIDIA Warp. It uses only what an adapter from outside has."""
