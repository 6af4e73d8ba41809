"""The same bars, however they were saved."""

import contextlib
import zipfile

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import frame, random_frame

FIELDS = ["open", "high", "low", "close", "volume"]
NAMES = [
    ["time", "asset", *FIELDS],
    ["Date", "Ticker", "Open", "High", "Low", "Close/Last", "Vol."],
    ["<DATE>", "<TICKER>", "<OPEN>", "<HIGH>", "<LOW>", "<CLOSE>", "<VOL>"],
    ["Datum", "Symbol", "Eröffnung", "Hoch", "Tief", "Schlusskurs", "Volumen"],
]
DATES = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%Y%m%d", "%b %d, %Y", "%d-%b-%Y"]


def panel(seed, freq="D", assets=3):
    table = random_frame(seed, 45, assets, holes=assets > 1, freq=freq).dropna()
    table = table[["time", "asset", *FIELDS]]
    table[FIELDS[:4]] = (table[FIELDS[:4]] * 20).round(2)
    return table.sort_values(["time", "asset"], ignore_index=True)


def saved(table, rng, folder):
    """Write `table` with a random choice of everything that a layout can vary in."""

    def pick(options):
        return options[rng.integers(len(options))]

    separator, decimal = pick([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"])
    grouped, sign = pick(["", ",", " "]), pick(["", "", "$"])
    marks = str.maketrans({".": decimal, ",": " " if grouped == " " else ",."[decimal == ","]})
    text = table.astype({"volume": "str"})
    for name in FIELDS[:4]:
        cells = table[name].map(f"{{:{',' * bool(grouped)}.2f}}".format)
        text[name] = sign + cells.str.translate(marks)
    daily = pd.DatetimeIndex(table["time"]).is_normalized
    if rng.random() < 0.2:
        text["time"] = table["time"].dt.as_unit(pick(["s", "ms", "us", "ns"])).astype("int64")
    else:
        clock = "" if daily else pick([" %H:%M", " %H:%M:%S", " %I:%M %p"])
        text["time"] = table["time"].dt.strftime(pick(DATES) + clock)
    text = pick([text, text[::-1], text.sample(frac=1, random_state=0)])
    text.columns = pick(NAMES)
    if rng.random() < 0.3:
        text = text.pivot(index=text.columns[0], columns=text.columns[1])
    else:
        text = text[list(rng.permutation(text.columns))]
    body = text.to_csv(sep=separator, index=text.columns.nlevels > 1, lineterminator="\n")
    body = pick(["", "Historical prices\n\n"]) + body + pick(["", "\n\n", "\nSource: a vendor\n"])
    body = body.replace("\n", pick(["\n", "\r\n"])).encode(pick(["utf-8", "utf-8-sig", "utf-16"]))
    if rng.random() < 0.2:
        with zipfile.ZipFile(folder / "p.zip", "w") as archive:
            archive.writestr("p.csv", body)
        return folder / "p.zip"
    (folder / "p.csv").write_bytes(body)
    return folder / "p.csv"


def assert_same(bars, table):
    pd.testing.assert_frame_equal(bars.to_frame(), table, check_like=True, check_dtype=False)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_layout_reads_back_equal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = panel(seed, ["D", "B", "7h", "500min"][seed % 4], 1 + seed % 3)
    assert_same(tt.load_bars(saved(table, rng, tmp_path)), table)


@pytest.mark.parametrize("seed", range(40))
def test_mangled_input_is_read_or_refused(tmp_path, seed):
    rng, table = np.random.default_rng(seed), panel(seed, ["D", "7h"][seed % 2])
    path = saved(table, rng, tmp_path)
    if seed % 5 == 0:
        path = tmp_path / f"p.{['parquet', 'xlsx', 'feather', 'csv.gz'][seed // 5 % 4]}"
        getattr(table, f"to_{path.suffixes[0][1:].replace('xlsx', 'excel')}")(path)
    whole = path.read_bytes()
    for _ in range(5):
        mangled = bytearray(whole[: rng.integers(len(whole))] if rng.random() < 0.3 else whole)
        for _ in range(rng.integers(1, 5)):
            at = int(rng.random() ** 3 * len(mangled))
            junk = rng.choice(list(b',;"\n\r\0 -.:/e9Z\xff'), rng.integers(4)).tolist()
            mangled[at : at + rng.integers(12)] = junk
        path.write_bytes(mangled)
        with contextlib.suppress(tt.UserError):
            assert (tt.load_bars(path).to_frame()["close"] > 0).all()


def test_workbooks_and_columnar_files(tmp_path):
    table = panel(0, "7h")
    table.to_excel(tmp_path / "long.xlsx", index=False, startrow=2, startcol=1)
    table.to_feather(tmp_path / "p.feather")
    wide = table.pivot(index="time", columns="asset")
    wide.to_excel(tmp_path / "wide.xlsx")
    wide.to_parquet(tmp_path / "wide.parquet")
    with pd.ExcelWriter(tmp_path / "sheets.xlsx") as book:
        for asset, rows in table.groupby("asset"):
            rows.drop(columns="asset").to_excel(book, sheet_name=asset, index=False)
    for path in tmp_path.iterdir():
        assert_same(tt.load_bars(path), table)
    assert_same(tt.load_bars(wide["close"]), table[["time", "asset", "close"]])


@pytest.mark.parametrize(
    ("text", "message", "options", "time", "close"),
    [
        ("date,close\n01/02/2024,5\n", "date_format", {"date_format": "%d/%m/%Y"}, "2024-02-01", 5),
        (
            "date,last,price\n2024-01-02,5,6\n",
            "data.columns.close",
            {"columns": {"close": "price"}},
            "2024-01-02",
            6,
        ),
        ("date\tclose\n2024-01-02\t1,234\n", "data.decimal", {"decimal": "."}, "2024-01-02", 1234),
        ("date;Clôture\n2024-01-02;5\n", "data.encoding", {"encoding": "cp1252"}, "2024-01-02", 5),
        (
            "time,close,open\n2024-01-02 09:30,5,5\n2024-01-02 15:00Z,6,6\n",
            "data.timezone",
            {"timezone": "America/New_York"},
            "2024-01-02 14:30",
            5,
        ),
    ],
)
def test_a_doubt_names_the_key_that_settles_it(tmp_path, text, message, options, time, close):
    (tmp_path / "p.csv").write_text(text, encoding="cp1252")
    with pytest.raises(tt.UserError, match=message):
        tt.load_bars(tmp_path / "p.csv")
    bars = tt.load_bars(tmp_path / "p.csv", **options)
    assert (bars.times[0], bars.array("close")[0, 0]) == (pd.Timestamp(time), close)


def test_suffixes_and_volume_in_money(tmp_path):
    (tmp_path / "k.csv").write_text("Date,Price,Vol.\n2024-01-02,5,1.5K\n2024-01-03,5,2.25M\n")
    assert tt.load_bars(tmp_path / "k.csv").array("volume")[:, 0].tolist() == [1500, 2_250_000]
    assert tt.load_bars(frame([50.0], quote_volume=[200])).array("volume").item() == 4


def test_an_actions_file_from_a_european_spreadsheet(cli, tmp_path):
    frame({"A": [10.0, 10, 20, 20], "B": [5.0] * 4}).to_csv("p.csv")
    (tmp_path / "a.csv").write_text("time;A;B\r\n04.01.2021;0,5;0,25\r\n;;\r\n", "utf-8-sig")
    data = ("data.path=p.csv", "data.drop_suspects=false")
    cli("backtest", "actions=a.csv", *data, "env.fee=0", "env.cash=100", "out=r")
    assert pd.read_csv("r/equity.csv")["agent"].tolist() == [100, 100, 150, 150]
