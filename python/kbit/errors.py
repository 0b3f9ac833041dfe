"""The exceptions that kbit raises or handles."""


class Error(Exception):
    """Bad input, or a failure outside the program. The message gives the cause and the cure."""


class KeywordError(Error, TypeError):
    """An unknown keyword, or an argument of the wrong type."""


class StopTraining(Exception):  # noqa: N818
    """A training callback raises this to end the run after the current step, with an adapter."""
