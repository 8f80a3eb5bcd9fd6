"""`bertjax bench`."""
