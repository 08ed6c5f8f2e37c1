"""Everything that gradbridge knows about JAX."""
