"""The commands as Python functions. Each validates its arguments before it imports JAX."""
