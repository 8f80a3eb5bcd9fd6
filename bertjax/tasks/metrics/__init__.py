"""Official metrics, reports and prediction files for the labeled tasks. Does not import JAX."""
