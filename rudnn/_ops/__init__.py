"""Per operation: the public function, its kernels and its launch plans."""
