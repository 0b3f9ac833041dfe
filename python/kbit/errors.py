"""The exceptions that kbit raises."""


class Error(Exception):
    """Bad input, or a failure outside the program. The message gives the cause and the cure."""


class KeywordError(Error, TypeError):
    """An unknown keyword, or an argument of the wrong type."""
