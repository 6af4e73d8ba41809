"""What a policy sees of its own account."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.envs import MaxDrawdown, ProfitTarget
from trl_trading.envs.state import solvent
from trl_trading.options import Count, checked
from trl_trading.transforms.base import Observation


@checked
class AccountState(Observation):
    """Per asset: its weight over the leverage, and whether it can be traded.

    With `env=brackets`, also how much of the way to the stop-loss and to the take-profit the
    price has gone. With a rule that ends the account, also how much of the way to that it is.
    """

    def __init__(self, name: str = "account") -> None:
        super().__init__(name)

    def prepare(self) -> None:
        self._rules = [r for r in self.env.rules if isinstance(r, MaxDrawdown | ProfitTarget)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.env.bars.assets), 2 + 2 * self.env.scheme.brackets + len(self._rules))

    def observe(self, tensordict: TensorDictBase) -> Tensor:
        env = self.env
        state = env.state
        weights, leverage = state.weights, env.broker.leverage
        columns = [weights if leverage == 1 else weights / leverage]
        if env.scheme.brackets:
            assert state.entry is not None and state.stop is not None and state.take is not None
            gain = state.position.sign() * (state.price / state.entry - 1)
            columns += [gain / torch.where(d != 0, d, torch.inf) for d in (-state.stop, state.take)]
        columns += [rule.progress(state).expand_as(state.price) for rule in self._rules]
        # An account on the edge of ruin has weights without bound.
        first, *rest = (column.float().clamp(-5, 5) for column in columns)
        if rest:
            return torch.stack([first, state.tradable.float(), *rest], -1)
        return torch.view_as_real(torch.complex(first, state.tradable.float()))  # a faster `stack`


@checked
class AccountHistory(Observation):
    """The last `size` bars of each asset's weight and of the account's return in percent.

    It is zero for bars before the episode.
    """

    def __init__(self, size: Count = 20, name: str = "history") -> None:
        super().__init__(name)
        self.size = size

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.env.bars.assets), self.size, 2)

    def observe(self, tensordict: TensorDictBase) -> Tensor:
        return torch.zeros(*tensordict.shape, *self.shape, device=self.env.device).float()

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        rows, before = [tensordict.get(self.name)], tensordict.get(keys.EQUITY)
        for state in self.env.path:
            gain = 100 * (state.equity - before) / solvent(before)
            pair = torch.broadcast_tensors(state.weights / self.env.broker.leverage, gain)
            rows.append(torch.stack(pair, -1).float().clamp(-20, 20).unsqueeze(-2))
            before = state.equity
        return next_tensordict.set(self.name, torch.cat(rows, -2)[..., -self.size :, :])
