"""The one exception that this package raises for causes outside the program."""


class BackendError(RuntimeError):
    """A back end or device cannot do the job. The message names the cause and the cure."""
