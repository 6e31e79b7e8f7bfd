"""The one exception for input that the user can mend."""


class UserError(Exception):
    """Bad input. The message names the file or flag and the cause; scripts exit with status 2."""
