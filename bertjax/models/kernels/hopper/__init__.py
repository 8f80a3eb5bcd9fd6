"""Pallas Mosaic GPU kernels for the H100 and H200, in bfloat16. Imported only when the backend selects them.

A "thread" in Pallas is a warpgroup of 128 lanes. All floating-point reductions have a deterministic order.
"""
