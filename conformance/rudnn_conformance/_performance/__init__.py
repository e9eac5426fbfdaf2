"""Speed and resources: one catalogue of workloads, which `rudnn compile`, `bench` and `tune` share."""
