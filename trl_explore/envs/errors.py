"""What is raised when a user's env breaks its own declarations."""


class EnvError(RuntimeError):
    """An env gave something that cannot be learned from. The message names the entry."""


class NonFiniteError(EnvError, FloatingPointError):
    """An env gave NaN or infinity."""
