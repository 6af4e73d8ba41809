import pandas as pd
import pytest
import torch

import trl_trading as tt


def assert_compiling_changes_no_result(tmp_path, *chosen):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    curves = []
    for flag in "false", "true":
        before = graphs["unique_graphs"]
        tt.train(tt.compose(*chosen, f"compile={flag}", f"out={tmp_path}/{flag}"), quiet=True)
        assert (graphs["unique_graphs"] > before) == (flag == "true")
        curves.append(pd.read_csv(tmp_path / flag / "curve.csv").drop(columns="seconds"))
    assert curves[1].to_numpy() == pytest.approx(curves[0].to_numpy(), rel=1e-3, abs=1e-5)
