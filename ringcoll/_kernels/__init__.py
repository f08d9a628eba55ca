"""Kernels reduce, convert and pack: in C where they can, else in NumPy, with the same bits."""
