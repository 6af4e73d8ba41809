import pytest
import torch
from torch.testing import assert_close

from trl_trading.policies import linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("strided", [False, True])
def test_onednn_gives_torchs_values_and_first_and_second_derivatives(monkeypatch, strided):
    torch.manual_seed(0)
    layer, inputs = linear.Linear(64, 48), torch.randn(4, 256, 128, requires_grad=True)
    leaves = (inputs, layer.weight, layer.bias)

    def derivatives(prefers):
        monkeypatch.setattr(linear, "_PREFERS_ONEDNN", prefers)
        outputs = layer(inputs[..., ::2] if strided else inputs[..., :64].clone())
        assert ("Product" in str(outputs.grad_fn.next_functions)) == prefers
        first = torch.autograd.grad(outputs.tanh().sum() + outputs.sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.sin().mean() for each in first), leaves)
        return outputs, first, second

    assert_close(derivatives(True), derivatives(False), rtol=1e-3, atol=2e-3)
