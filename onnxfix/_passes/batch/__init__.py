"""Batch a model by applying it to each row, as `vmap` does in JAX.

A batch that was traced at 1 has no stride, so its place cannot be read from the graph. It does
not have to be: any place that keeps the rows apart is right. `placement` picks the cheapest,
and `rows` moves the batch wherever two neighbours disagree.
"""
