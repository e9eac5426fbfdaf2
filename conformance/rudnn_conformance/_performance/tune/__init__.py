"""`rudnn tune`: search for faster launch plans."""
