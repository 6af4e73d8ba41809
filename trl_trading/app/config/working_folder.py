"""Letting a `_target_` name a module in the working folder."""

import sys
from importlib import machinery
from pathlib import Path
from types import ModuleType

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def put_on_path() -> None:
    """`python -m` puts the working folder on the path; a console script does not."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    sys.path_importer_cache[here] = _CodeFinder(here, *_LOADERS)


class _CodeFinder(machinery.FileFinder):
    """Passes over folders with no code, which Python would import as namespace packages.

    Libraries would take a folder of runs named `gym` or `triton` for their optional dependency.
    """

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec is None or spec.loader is not None:
            return spec
        names = (file.name for file in Path(self.path, fullname).rglob("*"))
        return (
            spec if any(name.endswith(tuple(machinery.all_suffixes())) for name in names) else None
        )
