"""PPO as TorchRL's tutorial writes it. Only the env and the last lines are ours."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import trl_trading as tt
from trl_trading.transforms import Flatten

FRAMES, FRAMES_PER_BATCH, MINIBATCH, EPOCHS = 1_024_000, 8192, 1024, 3

torch.manual_seed(0)
torch.set_num_threads(1)
blind = ("transforms.window=null", "transforms.indicators=null")  # the signal and the account
env = tt.make_env(tt.compose("data=planted", "env.short=true", *blind), transforms=[Flatten()])
inputs, spec = env.observation_spec["observation"].shape[-1], env.action_spec_unbatched

network = nn.Sequential(MLP(inputs, 2 * spec.shape[-1], num_cells=[64, 64]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
    spec=spec,
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
    return_log_prob=True,
)
critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]), in_keys=["observation"])

collector = Collector(
    env,
    actor,
    frames_per_batch=FRAMES_PER_BATCH,
    total_frames=FRAMES,
    auto_register_policy_transforms=False,
)
buffer = ReplayBuffer(
    storage=LazyTensorStorage(FRAMES_PER_BATCH), sampler=SamplerWithoutReplacement()
)
advantage = GAE(gamma=0.9, lmbda=0.5, value_network=critic, average_gae=True)
loss = ClipPPOLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2")
optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, FRAMES // FRAMES_PER_BATCH)

for rollout in collector:
    with torch.no_grad():
        advantage(rollout)
    buffer.extend(rollout.reshape(-1))
    for _ in range(EPOCHS * FRAMES_PER_BATCH // MINIBATCH):
        losses = loss(buffer.sample(MINIBATCH))
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()

run = tt.save_run(actor, env, "runs/torchrl_ppo")
print(tt.load_result(run).verdict)
print(tt.orders(run).to_string(index=False))
