"""The options of reading a file."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from trl_trading.errors import OptionError
from trl_trading.options import Duration, check_zone, checked


@checked
@dataclass(frozen=True, kw_only=True)
class Reading:
    """`docs/data.md` says what each does. A file that leaves no doubt needs none."""

    adjust: bool = True
    stamp: Literal["start", "end"] | None = None
    bar: Duration | None = None
    assets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    start: str | None = None
    end: str | None = None
    series: str | None = None
    fields: dict[str, str] | None = field(default_factory=dict)
    values: Literal["prices", "returns", "percent"] = "prices"
    calendar: str | dict[str, str] | None = None
    repair: bool = True
    drop_suspects: bool = False
    columns: dict[str, str] | None = field(default_factory=dict)
    date_format: str | None = None
    timezone: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_zone(self.timezone or "UTC")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            problem = f"={self.encoding} is not an encoding. Write one such as cp1252 or gbk."
            raise OptionError("encoding", problem) from None
