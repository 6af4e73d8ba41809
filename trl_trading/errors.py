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
