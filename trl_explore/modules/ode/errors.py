"""What an ODE solver raises."""


class SolverError(FloatingPointError):
    """The adaptive solver failed on some row, so none of the batch's results can be trusted."""
