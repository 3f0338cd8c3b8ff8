"""The `compile` and `cuda_graph` strategies."""
