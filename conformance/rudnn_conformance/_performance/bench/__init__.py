"""`rudnn bench`: check each workload, and time it beside its peers."""
