"""Known failures: what an entry accepts, the file that lists them, and how entries are made from a run."""
