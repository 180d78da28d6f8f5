"""Fitting a world model to a run's stored steps."""
