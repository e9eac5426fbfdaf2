"""Faults in rudnn's own components and kernels: edits to their source that exist in memory only."""
