class InputError(Exception):
    """The input or the settings were refused. The message names the cause and the fix."""
