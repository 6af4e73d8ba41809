"""What columns are called, and what their cells look like."""

import re
from collections.abc import Collection, Iterable

# For each role, its names in groups from most to least certain, in `plain` form.
_NAMES = {
    "time": (
        "date datetime tradedate datadate tradingdate dates pricedate gmttime localtime opentime "
        "datum fecha data tarih dtyyyymmdd observationdate dlycaldt 日期 交易日期 日付 날짜 дата",
        "time timestamp unix unixtimestamp unixtime epoch ts timeutc dateutc timeopen windowstart "
        "uhrzeit zeit heure hora 时间 время",
    ),
    "asset": (
        "asset ticker tic symbol tscode instrument pair tickersymbol 股票代码 代码",
        "code stock security securityid permno isin",
        "name",
    ),
    "open": (
        "open dayopen openprice openingprice pxopen prcod erster eröffnung eroeffnung ouverture "
        "ouv apertura abertura 开盘 开盘价 始値 시가 откр",
    ),
    "high": (
        "high dayhigh highprice pxhigh prchd hoch haut plushaut máximo máxima 最高 最高价 高値 "
        "고가 макс",
    ),
    "low": (
        "low daylow lowprice pxlow prcld tief bas plusbas mínimo mínima 最低 最低价 安値 저가 мин",
    ),
    "close": (
        "close closeprice closingprice closelast pxlast prccd schlusskurs schluss clôture cierre "
        "fechamento chiusura 收盘 收盘价 終値 종가",
        "price last lastprice ltp tradeprice zuletzt kurs dernier último цена",
    ),
    "adj_close": ("adjclose adjustedclose closeadj adjcloseprice adjprice adjustedprice",),
    "split_factor": ("ajexdi",),
    "volume": (
        "volume cshtrd pxvolume stuecke stücke basevolume sharestraded totaltradedquantity "
        "成交量 出来高 거래량",
        "vol volumen size qty quantity",
    ),
    "money_volume": (
        "quotevolume quoteassetvolume volumecurrency volumeusd volumeusdt volumeeur dollarvolume",
    ),
    "bid": ("bid bidprice bestbid",),
    "ask": ("ask askprice bestask offer",),
}
_RANKED = {
    name: (role, rank)
    for role, ranks in _NAMES.items()
    for rank, names in enumerate(ranks)
    for name in names.split()
}
ROLES = tuple(_NAMES)
ASSET = tuple(" ".join(_NAMES["asset"]).split())
# CRSP's names. Some are tickers too, so they count only beside its other columns.
CRSP = {"prc": "close", "dlyprc": "close", "cfacpr": "split_factor", "permno": "asset"}
CRSP |= {
    "openprc": "open",
    "dlyopen": "open",
    "dlyhigh": "high",
    "dlylow": "low",
    "dlyvol": "volume",
}
RETURNS = ("return", "returns", "ret", "dlyret", "totalreturn", "pctchange", "pctchg")
CURRENCY_COLUMNS: tuple[str, ...] = ("currency", "ccy", "curcdd", "crncy", "currencycode", "curr")
CURRENCY_COLUMNS += tuple(
    whose + name
    for whose in ("quote", "price", "trading", "contract", "local", "listing", "settlement")
    for name in ("currency", "ccy")
)
# These letters are tickers too, so they name fields only if o, h, l and c are all present.
LETTERS = {"o": "open", "h": "high", "l": "low", "c": "close", "v": "volume", "t": "time"}
EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None", "-", "--", ".")
CURRENCY = "US\\$|R\\$|[$€£¥₹₩₽₿]|USD|EUR|GBP|CHF|JPY|INR"
SPACES = " \u00a0\u202f\u2019'"
NUMBER = re.compile(
    rf"[-+(\u2212]?(?:{CURRENCY})? ?-?[.,]?\d[\d.,{SPACES}]*(?:[eE][-+]?\d+)?"
    rf"\s?(?:[KkMB%]|{CURRENCY})?\)?"
)
_MONTH = r"[A-Za-z]{3,9}\.?"
TIME = re.compile(
    rf"(?:\d{{1,4}}[-/.年]\d\d?[-/.月]\d{{1,4}}日?|\d\d?[-/ ]?{_MONTH}[-/ ]?\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}|\d{{4}}-\d\d|\d{{8}})(?:[ T]+\d[\w:.+\-/ ]*)?"
    r"|-?\d{9,19}(?:\.\d+)?|(?:19|20)\d\d(?:0[1-9]|1[0-2])"
)
ADJUSTED = re.compile(r"(?!.*unadj)(clos.*|price|last|px)?adj(usted)?(clos.*|price|last|px)?")
CLOCK = re.compile(r"\d\d?:\d\d[\w:.+\- ]*|\d{1,6}|\d{9}")


def plain(label: object) -> str:
    """Normalise a label: drop case, punctuation, a prefix such as "4. " and a suffix " (2)"."""
    return re.sub(r"^\d+[a-z]?\. | \(\d+\)$|[\W_]", "", str(label).strip().casefold())


def ranked(label: object) -> tuple[str, int]:
    """Return a label's role ("" for none) and its rank, where 0 is the most certain."""
    return _RANKED.get(plain(label), ("", 0))


def role(label: object) -> str:
    return ranked(label)[0]


def words(name: str) -> tuple[str, ...]:
    """Split an asset's name at its punctuation, without case or a suffix such as "US Equity"."""
    bare = re.sub(r"((\s+\w\w)?\s+equity|\s+(comdty|curncy|index))\s*$", "", name.casefold())
    return tuple(re.findall(r"[^\W_]+", bare)) or (name,)


def match_assets(labels: Iterable[str], assets: Collection[str]) -> dict[str, str]:
    """Map each label that can mean only one asset to it, as BRK.B and brk/b mean BRK-B."""
    labels, exact = list(labels), set(assets)
    alike: dict[tuple[str, ...] | str, set[str]] = {}
    for asset in exact:
        alike.setdefault(words(asset), set()).add(asset)
    for asset in exact.difference(labels):  # BTCUSDT is BTC/USDT, unless the labels have both
        alike.setdefault("".join(words(asset)), set()).add(asset)
    found = {
        label: exact & {label} or alike.get(words(label)) or alike.get("".join(words(label)), set())
        for label in labels
    }
    return {label: min(meant) for label, meant in found.items() if len(meant) == 1}


def number_pattern(decimal: str) -> str:
    """Build the regex of a number with this decimal mark, and Western or Indian digit groups."""
    mark, group = re.escape(decimal), "[,]" if decimal == "." else "[.]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}"
    number = rf"[-+]?(?:(?:\d+|{grouped})(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"
    return number.replace(r"\d", "[0-9]")
