"""The error behind exit status 2."""


class CannotRunError(Exception):
    """A command cannot do its job. The message is meant for the user, and says why."""
