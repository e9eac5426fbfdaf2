"""`rudnn compile`: build kernels without a GPU, and judge their machine code."""
