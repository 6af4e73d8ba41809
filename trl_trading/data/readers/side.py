"""What all the tables beside the prices share: how they are read, and how they name assets."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.tables import RawTable, read_tables
from trl_trading.errors import UserError


def side_options(options: ReadOptions) -> ReadOptions:
    """Return the options without those that describe only the file of prices."""
    return replace(options, columns={}, repair=True)


def side_tables(path: str, options: ReadOptions, header: Collection[str] = ()) -> list[RawTable]:
    """Read every table at `path`, without its empty rows. `header` is as in `read_tables`."""
    own = side_options(options)
    tables = [table for file in find_files(path) for table in read_tables(file, own, header)]
    return [replace(table, frame=table.frame.dropna(how="all")) for table in tables]


def assets_named(
    labels: Iterable[str], assets: Sequence[str], origin: str, every: bool = False
) -> dict[str, str]:
    """Map a table's names to the assets, and refuse a name that may be a misspelt asset.

    Args:
        every: the table should have every asset, so any name that is left over is such a name.
    """
    labels = list(dict.fromkeys(labels))
    found = names.match_assets(labels, assets)
    spare = {label: names.words(label) for label in labels if label not in found}
    for asset in sorted(set(assets) - set(found.values())):
        own = names.words(asset)
        near = [label for label, words in spare.items() if _is_near(own, words, asset + label)]
        if near := near or (difflib.get_close_matches(asset, spare, 1, 0) if every else []):
            other = f"add {asset} to the file with empty values, or " if every else ""
            raise UserError(
                f"{origin} has {near[0]!r}, which the prices lack, and lacks their {asset!r}. If "
                f"they are one asset, rename it. If not, {other}leave it out with data.assets."
            )
    return found


def _is_near(one: tuple[str, ...], other: tuple[str, ...], text: str) -> bool:
    """Whether the names differ only by a suffix as in AAPL.US, or a prefix as in NYSE:IBM."""
    short, long = sorted((one, other), key=len)
    is_same = "".join(one) == "".join(other)
    return is_same or long[: len(short)] == short or (":" in text and long[1:] == short)
