"""The error that stops a build."""


class BuildError(Exception):
    """The message names the cause and the remedy, so it is shown without a traceback."""
