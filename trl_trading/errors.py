"""Errors that the user can fix."""


class UserError(Exception):
    """Bad input. The message names the cause and the remedy."""


class OptionError(UserError):
    """A bad value for one named option of a part."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option = option
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.option}{self.problem}"


class DamagedFile(UserError):
    """A file that we wrote can no longer be read."""

    def __str__(self) -> str:
        path, reason = self.args
        return f"{path} is damaged ({' '.join(reason.split())}). Restore it from a copy."


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run. The message says how to resume."""

    def __init__(self, advice: str, signal: int) -> None:
        super().__init__(advice, signal)
        self.advice, self.signal = advice, signal

    def __str__(self) -> str:
        return self.advice
