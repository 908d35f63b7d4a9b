"""The errors that reach a user. Each says what happened and what to do about it."""


class AutotuneError(Exception):
    """autotune cannot go on. `message` is the cause and `remedy` is what to try."""

    exit_status = 1

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


class InputError(AutotuneError):
    """A file, option or command that the user gave cannot be used."""

    exit_status = 2
