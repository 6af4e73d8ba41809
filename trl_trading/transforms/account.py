"""What a policy sees of its own account, and of its last action."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Transform

from trl_trading import keys
from trl_trading.envs import MaxDrawdown, ProfitTarget
from trl_trading.envs.transformed import unwrap
from trl_trading.ledger.types import equity_divisor
from trl_trading.transforms.base import Observation
from trl_trading.utils.options import Count, checked
from trl_trading.utils.parts import pure


@pure
@checked
class AccountState(Observation):
    """Per asset: its weight over the leverage, and whether it can be traded.

    With `env=brackets`, also how much of the way to the stop-loss and to the take-profit the
    price has gone. With a rule that ends the account, also how much of the way to that it is.
    """

    def __init__(self, name: str = keys.ACCOUNT) -> None:
        super().__init__(name)

    def prepare(self) -> None:
        self._rules = [r for r in self.env.rules if isinstance(r, MaxDrawdown | ProfitTarget)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.env.bars.assets), 2 + 2 * self.env.scheme.brackets + len(self._rules))

    def observe(self, tensordict: TensorDictBase) -> Tensor:
        env = self.env
        state = env.state
        weights, leverage = state.weights, env.account.leverage
        columns = [weights if leverage == 1 else weights / leverage]
        if env.scheme.brackets:
            assert state.entry is not None and state.stop is not None and state.take is not None
            gain = state.position.sign() * (state.price / state.entry - 1)
            columns += [gain / torch.where(d != 0, d, torch.inf) for d in (-state.stop, state.take)]
        columns += [rule.progress(state).expand_as(state.price) for rule in self._rules]
        # An account on the edge of ruin has weights without bound.
        first, *rest = (column.float().clamp(-5, 5) for column in columns)
        tradable = state.tradable.view(torch.uint8).float()  # bool converts four times as slowly
        if rest:
            return torch.stack([first, tradable, *rest], -1)
        return torch.view_as_real(torch.complex(first, tradable))  # a faster `stack`


@pure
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
        seen, env = tensordict.get(self.name), self.env
        for history, chosen in env.histories:
            equity = history.equity[-self.size - 1 :]
            before, after = equity[:-1], equity[1:]
            bars = history.bar[-len(after) :]
            values = history.position[-len(after) :] * env.market.close[bars]
            weights = values / equity_divisor(after) / env.account.leverage
            pair = torch.broadcast_tensors(weights, 100 * (after - before) / equity_divisor(before))
            new = torch.stack(pair, -1).float().clamp(-20, 20).movedim(0, -2)
            own = torch.cat([seen if chosen is None else seen[chosen], new], -2)
            own = own[..., -self.size :, :]
            seen = own if chosen is None else seen.index_copy(0, chosen, own)
        return next_tensordict.set(self.name, seen)


@pure
class Feedback(Transform):
    """Adds the last action, one-hot if discrete, and the last reward. Both start at zero."""

    ACTION, REWARD = "last_action", "last_reward"

    def __init__(self) -> None:
        super().__init__(in_keys=[], out_keys=[self.ACTION, self.REWARD])

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        action, shape = tensordict.get(keys.ACTION), self._action_shape()
        if not action.is_floating_point():
            action = torch.nn.functional.one_hot(action, shape[-1])
        next_tensordict.set(self.ACTION, action.float().reshape(shape))
        return next_tensordict.set(self.REWARD, next_tensordict.get(keys.REWARD).float().asinh())

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        for key, shape in (self.ACTION, self._action_shape()), (self.REWARD, (*fresh.shape, 1)):
            fresh.set(key, torch.zeros(shape, dtype=torch.float32, device=fresh.device))
        return fresh

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for key, shape in (self.ACTION, self._action_shape()), (self.REWARD, (*spec.shape, 1)):
            spec[key] = Unbounded(shape, dtype=torch.float32, device=spec.device)
        return spec

    def _action_shape(self) -> tuple[int, ...]:
        spec = unwrap(self.container).action_spec
        return (*spec.shape, int(spec.n) if isinstance(spec, Categorical) else 1)
