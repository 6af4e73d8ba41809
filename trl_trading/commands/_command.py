"""What makes a typed function a command.

The function takes its positional arguments, then `*overrides`, then its own keys by keyword. Its
docstring is the command's help: a summary, then `Args:` and `Examples:`.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin

from trl_trading.commands import PYTHON_ONLY
from trl_trading.errors import UserError
from trl_trading.experiment.config import invoked_as, unused_folder
from trl_trading.experiment.key_sets import check_keys
from trl_trading.experiment.overrides import key_of, protect, split_items, value_of
from trl_trading.reporting.console import Terminal
from trl_trading.utils import progress
from trl_trading.utils.limits import explained_memory
from trl_trading.utils.options import validated
from trl_trading.utils.progress import Display

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SMALLER = "Use less data, or lower a size such as env.num_envs, policy.hidden or loss.buffer_size."
FROM_CONFIG: Any = ...  # the default of a key that a config or a preset may set too


@dataclass(frozen=True)
class Command:
    """What a command declares about itself.

    Attributes:
        keys: the config keys that it accepts; see `experiment.key_sets`.
        ignored: those that it ignores with a note.
        shell: the shell's key for each positional argument whose name differs.
        writes: whether the shell gives it a new folder under `runs/`, if there is no `out`.
        not_repeated: keys that the command in its report leaves out.
        status: gives the shell's exit status for what it returns.
    """

    function: Callable[..., Any]
    keys: Collection[str]
    ignored: Collection[str] = ()
    shell: Mapping[str, str] = field(default_factory=dict)
    writes: bool = False
    not_repeated: Collection[str] = ("out",)
    status: Callable[[Any], int] = lambda _: 0

    @property
    def name(self) -> str:
        return self.function.__module__.rpartition(".")[2]

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return signature(self.function).parameters

    @cached_property
    def own_keys(self) -> dict[str, Parameter]:
        """Its parameters that the shell can give, by the shell's key."""
        named = (each for each in self.parameters.values() if each.kind is not each.VAR_POSITIONAL)
        return {self.shell.get(p.name, p.name): p for p in named if p.name not in PYTHON_ONLY}

    def check(self, overrides: Sequence[str]) -> None:
        check_keys(self.name, overrides, {*self.keys, *self.own_keys}, self.ignored)

    def run_in_shell(self, words: Sequence[str], **options: Any) -> int:
        """Call the function with the words of a command line, and return the exit status."""
        words, positional = list(words), []
        if self.writes and not value_of(words, "out"):
            words.append(f"out={unused_folder(self.name)}")
        for word in words:
            protect(word)  # which refuses one that is not key=value
        for parameter in self.parameters.values():
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                key = self.shell.get(parameter.name, parameter.name)
                if (value := value_of(words, key)) is None and parameter.default is parameter.empty:
                    raise UserError(
                        f"`{self.name}` needs {key}=. See trl-trading {self.name} --help."
                    )
                positional.append(None if parameter.name in PYTHON_ONLY else value)
                words = [w for w in words if key_of(w) != key or parameter.name in PYTHON_ONLY]
        return self.status(self(*positional, *words, **options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        count = list(self.parameters).index("overrides")
        positional, overrides = args[:count], list(args[count:])
        if not all(isinstance(word, str) for word in overrides):
            raise UserError('Give each override as text of its own, such as "env.fee=0.002".')
        typed = self._repeatable(positional, overrides, kwargs)
        keywords = {k: p for k, p in self.own_keys.items() if p.kind is p.KEYWORD_ONLY}
        for key, parameter in keywords.items():
            if any(key_of(word) == key for word in overrides):
                if key in kwargs:
                    raise UserError(f"{key} is given twice. Keep the argument or the override.")
                kwargs[key] = parsed(value_of(overrides, key), get_args(parameter.annotation))
            if key in kwargs:
                kwargs[key] = validated(key, parameter.annotation, kwargs[key])
        overrides = [word for word in overrides if key_of(word) not in keywords]
        check_keys(self.name, overrides, self.keys, self.ignored, self.own_keys)
        with explained_memory("The command", _SMALLER), invoked_as(typed), self._display(kwargs):
            return self.function(*positional, *overrides, **kwargs)

    def _repeatable(
        self, positional: Sequence[Any], overrides: Sequence[str], kwargs: Mapping[str, Any]
    ) -> list[str]:
        """Return the words that repeat this call in a shell; none if it was given objects."""
        given = dict(zip(self.parameters, positional, strict=False)) | dict(kwargs)
        words = []
        for name, value in given.items():
            if value is None or name == "quiet" or (isinstance(value, list | tuple) and not value):
                continue
            has_objects = bool(getattr(value, "transforms", None))  # as a `Run` may
            if has_objects or not isinstance(value, str | os.PathLike | int | float):
                return []
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            words.append(f"{self.shell.get(name, name)}={text}")
        kept = (word for word in (*words, *overrides) if key_of(word) not in self.not_repeated)
        return [self.name, *kept]

    def _display(self, kwargs: Mapping[str, Any]) -> AbstractContextManager[None]:
        """A command that takes `quiet` prints in Python too. The others print only in the shell."""
        if "quiet" not in self.parameters:
            return nullcontext()
        return progress.showing(Display() if kwargs.get("quiet") else Terminal())


def command(keys: Collection[str], **declared: Any) -> Callable[[_Function], _Function]:
    """Make a function a command. The arguments are the attributes of `Command`."""

    def decorate(function: _Function) -> _Function:
        declaration = Command(function, keys, **declared)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return declaration(*args, **kwargs)

        call.command = declaration  # type: ignore[attr-defined]
        return cast(_Function, call)

    return decorate


def parsed(text: str | None, kinds: Sequence[Any]) -> Any:
    """Read "[a,b]" as a list, if one of these types is a sequence and no file has that name."""
    takes_list = any(get_origin(kind) is Sequence for kind in kinds)
    is_list = text is not None and text[:1] + text[-1:] == "[]" and not Path(text).exists()
    return split_items(str(text)[1:-1]) if takes_list and is_list else text


def announce(report: Any, folder: Path) -> None:
    """Show a report, and say where it was written."""
    if report is not None:
        progress.show(report)
    progress.say(f"\nWrote {folder}. Open {folder / 'report.html'}.")
