"""One case on one subject: its tensors, its calls and its verdict."""
