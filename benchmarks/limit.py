"""The limits of training speed: the networks' passes and optimiser steps on ready tensors."""

import time

import torch
from torch import nn

from trl_trading.policies.encoders import Dense

SEEN, ACTIONS, STEPS, BATCH, EPOCHS = 300, 30, 16, 1024, 4


def ppo_limit(accounts, rounds, device="cpu"):
    """Frames a second. There is no env, no sampling, no shuffling and no advantage."""
    with torch.device(device):
        actor, critic = (
            nn.Sequential(Dense(SEEN, (64, 64), "tanh"), nn.Linear(64, n)) for n in (ACTIONS, 1)
        )
        log_scale = nn.Parameter(torch.zeros(ACTIONS))
        seen, draw = torch.randn(STEPS * accounts, SEEN), torch.randn(BATCH, ACTIONS)
        old, advantage, target = torch.randn(3, BATCH)
    weights = [*actor.parameters(), *critic.parameters(), log_scale]
    optimizer = torch.optim.Adam(weights, 1e-5, fused=True)
    started = time.perf_counter()
    for _ in range(rounds):
        with torch.no_grad():
            for step in seen.split(accounts):
                actor(step)
            critic(seen)
        for batch in seen.split(BATCH) * EPOCHS:
            score = (draw - actor(batch)) * (-log_scale).exp()
            ratio = ((0.5 - 0.5 * score**2 - log_scale).sum(-1) - old).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = nn.functional.mse_loss(critic(batch)[:, 0], target) / 2 - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    loss.item()  # waits for a GPU
    return rounds * len(seen) / (time.perf_counter() - started)


def pathwise_limit(accounts, seen, device="cpu", rounds=8, actions=ACTIONS):
    """Frames a second. There is no env, and so no gradient by the observations."""
    with torch.device(device):
        actor = nn.Sequential(Dense(seen, (64, 64), "tanh"), nn.Linear(64, actions))
        steps = torch.randn(STEPS, accounts, seen)
    optimizer = torch.optim.Adam(actor.parameters(), 1e-5, fused=True)
    started = time.perf_counter()
    for _ in range(rounds):
        loss = torch.stack([actor(step).tanh().mean() for step in steps]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    loss.item()  # waits for a GPU
    return rounds * STEPS * accounts / (time.perf_counter() - started)
