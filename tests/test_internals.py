"""Each call to a private API gives what the public way does."""

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from trl_trading.utils import internals


def test_an_unchecked_tensordict_equals_a_checked_one():
    entries = {"a": torch.arange(3)}
    made = internals.unchecked_tensordict(entries, torch.Size([3]), torch.device("cpu"))
    assert (made == TensorDict(entries, [3], "cpu")).all() and made.shape == (3,)


def test_setting_an_entry_reaches_the_tensordict():
    step = TensorDict(a=torch.zeros(2), batch_size=[2])
    internals.entries_of(step)["next"] = TensorDict(a=torch.ones(2), batch_size=[2])
    assert step["next", "a"].tolist() == [1, 1]


def test_selecting_rows_equals_indexing():
    data = TensorDict({"a": torch.randn(4, 2), "next": {"b": torch.randn(4, 2, 3)}}, [4, 2])
    rows = torch.tensor([3, 0, 3])
    assert (internals.select_rows(data, rows) == data[rows]).all()


def test_asking_for_a_value_estimator_makes_none():
    actor = QValueActor(nn.Linear(2, 2), in_keys=["observation"], action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical")
    assert not any(internals.has_value_estimator(loss) for _ in range(2))
    loss.make_value_estimator()
    assert internals.has_value_estimator(loss)
