"""Digests of the user's own code, so that a run is never continued or traded with other code."""

import ast
import hashlib
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

from trl_trading.errors import UserError
from trl_trading.experiment.config import Config
from trl_trading.utils.parts import is_local, is_user_defined

_GROUPS = ("task", "env", "transforms", "policy", "loss", "strategy")


def named_parts(*nodes: Any) -> Iterator[Any]:
    """Yield the class or function of each `_target_` in these config nodes that can be imported."""
    for node in nodes:
        if isinstance(node, Mapping):
            with suppress(ImportError, AttributeError, ValueError, KeyError, TypeError):
                yield pkgutil.resolve_name(node["_target_"])
            yield from named_parts(*node.values())
        elif isinstance(node, list):
            yield from named_parts(*node)


def config_parts(config: Config) -> list[Any]:
    """List the classes and functions that a run with this config trains with."""
    return list(named_parts(*(getattr(config, group) for group in _GROUPS)))


def code_digests(parts: Iterable[Any]) -> dict[str, str]:
    """Hash each class or function of the user's, with the definitions that it uses, by full name.

    An entry has two hashes, of which one must match. That of the syntax ignores comments and
    layout. That of the text survives a Python that prints syntax in another way.
    """
    found = {}
    for part in parts:
        if is_user_defined(part) and (texts := _sources(part)):
            syntax = (ast.unparse(_without_docstrings(ast.parse(text))) for text in texts)
            found[_name(part)] = f"{_hash(''.join(texts))} {_hash(chr(10).join(syntax))}"
    return found


def source_digest(part: Any) -> str:
    """Hash the text of a class or a function alone."""
    return _hash(inspect.getsource(_definition(part)))


def refuse_edits(trained: Mapping[str, str], parts: Iterable[Any]) -> None:
    """Raise if one of `parts` is no longer the code whose digest `trained` has."""
    if names := edited(trained, code_digests(part for part in parts if _name(part) in trained)):
        raise UserError(
            f"{names[0]}, or code that it uses, has been edited since the run was trained. "
            "Restore it, or train again with another out=."
        )


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """List the parts that both have digests of, and whose code differs."""
    return [n for n in now if n in before and {*now[n].split()}.isdisjoint(before[n].split())]


def _name(part: Any) -> str:
    return f"{part.__module__}.{part.__qualname__}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _definition(part: Any) -> Any:
    """Return the function that a decorator made into a class, or else `part`."""
    return inspect.unwrap(getattr(part, "__dict__", {}).get("_function", part))


def _sources(part: Any) -> list[str]:
    """Return the source of `part`, and of the user's functions, classes and constants in it."""
    package, texts = part.__module__.partition(".")[0], dict[str, Any]()
    pending: list[tuple[Any, str]] = []

    def add(text: str, module: Any) -> None:
        if text not in texts:
            texts[text] = module
            pending.append((module, text))

    def follow(value: Any) -> None:
        value = _definition(value)
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            value = type(value)
        if value.__module__.partition(".")[0] == package or is_local(value):
            with suppress(OSError, TypeError, SyntaxError):  # code typed at a prompt has no source
                ast.parse(text := textwrap.dedent(inspect.getsource(value)))
                add(text, sys.modules.get(value.__module__))

    follow(part)
    for module, text in pending:
        for home, name in _globals_in(text, module):
            follow(vars(home)[name])
            for statement in _assignments(home, name):
                add(statement, home)
    return list(texts)


def _globals_in(text: str, module: Any) -> Iterator[tuple[Any, str]]:
    """Yield the module and the name of each global that `text` uses, also as `helpers.name`."""
    known = getattr(module, "__dict__", {})
    nodes = list(ast.walk(ast.parse(text)))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    inner, outer = _imports(text), _imports(_source_of(module))
    known = known | {name: home for name, (home, attribute) in inner.items() if not attribute}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id not in local:
            home, attribute = (outer | inner).get(node.id, (None, ""))
            if attribute:
                yield home, attribute
            elif node.id in getattr(module, "__dict__", ()):
                yield module, node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            other = known.get(node.value.id)
            if inspect.ismodule(other) and is_local(other) and node.attr in vars(other):
                yield other, node.attr


def _source_of(module: Any) -> str:
    try:
        ast.parse(source := inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):  # as in a notebook
        return ""
    return source


def _imports(text: str) -> dict[str, tuple[Any, str]]:
    """Map the names that `text` imports from the user's files to their module and attribute."""
    found = {}
    for node in ast.walk(ast.parse(text)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = getattr(node, "module", None) or alias.name
            name = alias.name if isinstance(node, ast.ImportFrom) else ""
            with suppress(ImportError, ValueError, KeyError):
                home = import_module(path)
                if is_local(home) and not (name and inspect.ismodule(vars(home)[name])):
                    found[alias.asname or alias.name] = home, name
    return found


def _assignments(module: Any, name: str) -> list[str]:
    """Return the statements at the top of a module that give `name` its value."""
    found, value = _top_level(_source_of(module)).get(name, []), vars(module)[name]
    return found or ([f"{name} = {value!r}\n"] if type(value) in (int, float, bool) else [])


@lru_cache(maxsize=32)
def _top_level(source: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    text = ast.get_source_segment(source, statement)
                    found.setdefault(node.id, []).append(f"{text}\n")
    return found


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree
