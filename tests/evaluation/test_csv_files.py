import numpy as np
import pandas as pd
import pytest

from trl_trading.evaluation.result import significant, write_csv


@pytest.mark.parametrize("freq", ["D", "min", "250ms"])
@pytest.mark.parametrize("name", ["A", 'a,"b"', "two\nlines"])
def test_pandas_reads_back_what_was_written(tmp_path, freq, name):
    columns = {
        "time": pd.date_range("2021-01-04", periods=4, freq=freq),
        "asset": pd.array([name, "é", "B", "B"], dtype="str"),
        name: [0.1 + 0.2, -1e-300, np.nan, 1e15],
        "whole": [1.0, -2.0, 0.0, 9_999_999_999.0],
    }
    write_csv(table := pd.DataFrame(columns), path := tmp_path / "table.csv")
    again = pd.read_csv(path, parse_dates=["time"])
    pd.testing.assert_frame_equal(again, table, rtol=1e-15, atol=0)


def test_significant_digits_are_those_of_printf():
    values = np.random.default_rng(0).normal(size=500) * 10.0 ** np.arange(-12, 3, 0.03)
    assert significant(values, 6).tolist() == [float(f"{each:.6g}") for each in values]
