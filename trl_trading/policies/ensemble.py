"""Several policies as one."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule

from trl_trading import keys
from trl_trading.policies.networks import Policy
from trl_trading.policies.specs import Specs


class Ensemble(Policy):
    """The mean of its members' continuous actions. Their memories lie side by side in its own."""

    def __init__(self, members: Sequence[Policy]) -> None:
        remembers = members[0].state_size > 0
        out_keys = [keys.ACTION, *[keys.MEMORY] * remembers]
        TensorDictModule.__init__(self, torch.nn.Identity(), members[0].in_keys, out_keys)
        self.members = torch.nn.ModuleList(members)
        self._specs, self._any_universe = members[0].specs, members[0].any_universe
        self._sizes = [member.state_size for member in members]

    @property
    def specs(self) -> Specs:
        return self._specs

    @property
    def any_universe(self) -> bool:
        return self._any_universe

    @property
    def state_size(self) -> int:
        return sum(self._sizes)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        memory, acted = tensordict.get(keys.MEMORY, None), []
        for index, member in enumerate(self.members):
            own = tensordict.copy()
            if memory is not None:
                own.set(keys.MEMORY, memory.split(self._sizes, -1)[index])
            acted.append(member(own))
        if self.state_size:
            tensordict.set(keys.MEMORY, torch.cat([each.get(keys.MEMORY) for each in acted], -1))
        return tensordict.set(keys.ACTION, torch.stack([a.get(keys.ACTION) for a in acted]).mean(0))
