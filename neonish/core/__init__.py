"""Tensors, graphs, the op table, and the one function through which every op runs."""
