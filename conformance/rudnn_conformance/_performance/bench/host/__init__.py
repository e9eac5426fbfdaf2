"""`rudnn bench --host`: how long calls keep the host busy, measured on a GPU or over a stand-in for CUDA."""
