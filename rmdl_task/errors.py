class InputError(Exception):
    """The input or the settings were refused. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Something outside a run stopped it, such as an input that changed. The message names the cause and the fix."""
