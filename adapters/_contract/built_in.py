"""The module and the class of each built-in adapter, other than NumPy's, which is always loaded."""

BUILT_IN = {
    "torch": ("gradbridge.adapters._torch.adapter", "TorchAdapter"),
    "jax": ("gradbridge.adapters._jax.adapter", "JaxAdapter"),
    "cupy": ("gradbridge.adapters._cupy", "CuPyAdapter"),
    "tensorflow": ("gradbridge.adapters._tensorflow", "TensorFlowAdapter"),
    "mlx": ("gradbridge.adapters._mlx", "MLXAdapter"),
    "warp": ("gradbridge.adapters._warp.adapter", "WarpAdapter"),
    "drjit": ("gradbridge.adapters._drjit", "DrJitAdapter"),
}
