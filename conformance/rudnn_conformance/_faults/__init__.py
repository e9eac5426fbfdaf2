"""The study behind `rudnn faults`: how the suites fare against seeded faults and against correct functions."""
