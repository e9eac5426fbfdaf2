"""Speed and resources. Imports run one way: make_gpu and tune, then bench and compile, then workloads."""
