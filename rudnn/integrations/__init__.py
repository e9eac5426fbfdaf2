"""Adapters that let other libraries run on rudnn. Each needs its own extra, so none is imported here."""
