"""Checking a part's options against its annotations, at construction."""

import difflib
import functools
import inspect
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar
from zoneinfo import ZoneInfo

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, validate_call

from trl_trading.errors import OptionError

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Unit = Annotated[float, Field(ge=0, le=1)]
# The digits are limited, so that a duration fits into a Timedelta.
Duration = Annotated[str, Field(pattern=r"^[1-9](\d{0,5} ?(s|min|h)|\d{0,3} ?[dDwW])$")]
Interval = Annotated[
    str, Field(pattern=r"^[1-9](\d{0,5} ?(s|min|h)|\d{0,3} ?[dDwWM])$")
]  # months too
ColumnName = Annotated[str, Field(strict=True, pattern=r"^[^\d.+-]|[A-Za-z_]{2}")]  # not a number
ClockTime = Annotated[str, Field(pattern=r"^([01]\d|2[0-3]):[0-5]\d$")]
_Class = TypeVar("_Class", bound=type)
_CONFIG = ConfigDict(
    arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
)


def checked(cls: _Class) -> _Class:
    """Make a class's constructor raise `OptionError` for arguments of a wrong type or range."""
    plain = cls.__init__  # type: ignore[misc]
    names = list(inspect.signature(plain).parameters)
    validator = functools.cache(lambda: validate_call(config=_CONFIG)(plain))  # slow to make

    @functools.wraps(plain)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            validator()(self, *args, **kwargs)
        except ValidationError as error:
            if not (lone := _lone_items(error)):
                raise _explain(error, names) from None
            init(
                self,
                *([each] if index in lone else each for index, each in enumerate(args, 1)),
                **{name: [each] if name in lone else each for name, each in kwargs.items()},
            )

    cls.__init__ = init  # type: ignore[misc]
    return cls


def validated(name: str, annotation: Any, value: Any) -> Any:
    """Return `value` as the type `annotation`, or raise an `OptionError` for the option `name`."""
    try:
        return TypeAdapter(annotation, config=_CONFIG).validate_python(value)
    except ValidationError as error:
        raise _explain(error, [], name) from None


def check_zone(name: str) -> None:
    """Raise an `OptionError` for the option `timezone` unless `name` is a time zone."""
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        problem = f"={name} is not a time zone. Write one such as America/New_York."
        raise OptionError("timezone", problem) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `choices`, or lists them."""
    choices = list(choices)
    if near := difflib.get_close_matches(word, choices, n=1) or choices * (len(choices) == 1):
        return f"Did you mean {near[0]!r}?"
    if not choices:
        return "There are none to choose from."
    shown = [*choices[:40], "..."] if len(choices) > 40 else choices
    return f"Choose from: {', '.join(shown)}."


def _lone_items(error: ValidationError) -> set[int | str]:
    """Find the list options that were given a single item, to be wrapped in a list."""
    return {
        problem["loc"][0]
        for problem in error.errors()
        if problem["type"] == "tuple_type"
        and len(problem["loc"]) == 1
        and isinstance(problem["input"], int | float | str)
    }


def _explain(error: ValidationError, names: list[str], name: str = "") -> OptionError:
    problems = error.errors()
    # A union reports once per member; the member of the right type has the useful complaint.
    first = min(problems, key=lambda p: p["type"].endswith(("_type", "_parsing")) or _is_column(p))
    where = name or first["loc"][0]
    name = names[where] if isinstance(where, int) and where < len(names) else str(where)
    if first["type"] == "unexpected_keyword_argument":
        return OptionError(name, f" is not an option. {suggest(name, names[1:])}")
    if first["type"].startswith("missing"):
        return OptionError(name, " is required. Give it a value.")
    complaint = first["msg"].replace("Input should", "it should").removeprefix("Value error, ")
    if first["type"] == "string_pattern_mismatch":
        is_clock = ":" in first["ctx"]["pattern"]
        complaint = f"write it like {'16:00' if is_clock else '30s, 5min, 4h, 1d or 1w'}"
        if name == "session":
            complaint = "write it like 09:30-16:00"
        if name == "decide_every":
            complaint = "give a number of bars, a duration that divides a day, like 4h, or 1w or 1M"
    shown = first["input"] if str(first["input"]).lstrip("-").isdigit() else repr(first["input"])
    is_text = any(each["type"] == "float_parsing" for each in problems)
    if is_text and str(first["input"]).endswith("%"):
        complaint = "write a fraction, such as 0.001 for 0.1%"
    return OptionError(name, f"={shown} is not valid: {complaint}.")


def _is_column(problem: Any) -> bool:
    return bool(problem.get("ctx", {}).get("pattern", "").startswith("^[^"))


def counted(number: int, noun: str) -> str:
    """Put a number before a noun, as in "1 bar" and "1,200 bars"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
