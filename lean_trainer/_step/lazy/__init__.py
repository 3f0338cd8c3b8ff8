"""Lazy tensors, which `chunked_loss` and `tiling` are built on.

The user's Python runs once, on tensors of the full shapes. Operators that keep the entries along some axis apart are
recorded instead of run. When a value is needed, its chain of operators runs a tile of that axis at a time, and again in
the backward pass. An operator is tiled only by a rule of its own, so code that mixes entries is never tiled.
"""
