"""Child processes, and the clock that limits them."""
