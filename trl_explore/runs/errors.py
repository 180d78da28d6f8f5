"""The error that a recipe shows as one sentence, without a traceback."""


class SettingError(ValueError):
    """A setting cannot work. The message names the key and says what to do."""
