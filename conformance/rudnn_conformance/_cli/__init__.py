"""The command line. Each command imports what is heavy inside its function, so that `--help` answers at once."""
