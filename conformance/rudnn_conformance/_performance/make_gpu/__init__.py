"""`make gpu`, and estimates of how long a check takes. All but `sampling` run with `python -m`."""
