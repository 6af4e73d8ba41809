"""A network and a loss of your own, named in the config like the shipped ones."""

from torch import nn
from torchrl.objectives import ClipPPOLoss

import trl_trading as tt
from trl_trading.losses import PPO
from trl_trading.policies import Encoder


class Gated(Encoder):
    def __init__(self, specs, hidden, activation):
        super().__init__(specs)
        self.width = hidden[-1]
        self.inlet = nn.Linear(self.size(), 2 * self.width)
        self.gate = getattr(nn.functional, activation)

    def forward(self, tensordict):
        value, gate = self.inlet(self.flat(tensordict)).chunk(2, -1)
        return value * self.gate(gate)


class RobustPPO(PPO):
    """PPO whose critic is not thrown by a crash."""

    def objective(self, actor, critic):
        return ClipPPOLoss(
            actor,
            critic,
            clip_epsilon=self.clip,
            entropy_coeff=self.entropy,
            loss_critic_type="smooth_l1",
            functional=False,
        )


if __name__ == "__main__":
    mine = ("policy._target_=custom_loss.Gated", "loss._target_=custom_loss.RobustPPO")
    tt.train(tt.compose(*mine, "frames=20000"))
