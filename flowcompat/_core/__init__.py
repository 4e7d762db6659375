"""Tensors, the op records, dispatch and the autograd engine: everything that ops are built from."""
