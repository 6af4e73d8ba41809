"""A loss of your own, named in the config like the shipped ones."""

from torchrl.objectives import ClipPPOLoss

import trl_trading as tt
from trl_trading.losses import PPO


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
    tt.train(tt.compose("loss._target_=custom_loss.RobustPPO", "frames=20000"))
