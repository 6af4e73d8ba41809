"""Hedging a sold call: an env, a market and a task of your own. Run these from this folder:

    trl-trading train --config-dir conf -m preset=hedging env.cost=0.0005,0.002 seed=0,1
    trl-trading train --config-dir conf preset=hedging data=file data.path=index.csv

A file needs a column `vix`, the implied volatility in percent.
"""

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDict
from torch.special import ndtr
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

import trl_trading as tt
from trl_trading.data import DataSource
from trl_trading.tasks import GenericTask


class Brownian(DataSource):
    is_synthetic = True

    def __init__(self, bars=50_000, volatility=0.2, seed=0):
        self.bars, self.volatility, self.seed = bars, volatility, seed

    def load(self):
        daily = self.volatility / 252**0.5
        moves = np.random.default_rng(self.seed).normal(-(daily**2) / 2, daily, self.bars)
        times = pd.bdate_range("1900-01-01", periods=self.bars)
        columns = {"close": 100 * np.exp(moves.cumsum()), "vix": 100 * self.volatility}
        return tt.load_bars(pd.DataFrame(columns, times))


class Hedging(EnvBase):
    """Sells an at-the-money call on a random day. The action corrects Black and Scholes's delta."""

    def __init__(self, bars, period, num_envs=1024, days=21, cost=0.0005, risk_aversion=10):
        super().__init__(batch_size=[num_envs])
        self.days, self.cost, self.risk_aversion = days, cost, risk_aversion
        rows, self.generator = slice(period.start, period.stop), torch.Generator()
        self.close, self.vix = (
            torch.tensor(bars[k].ffill().to_numpy()[rows, 0]) for k in ("close", "vix")
        )
        # A policy sees every entry that is not a whole number.
        whole = {name: Unbounded((num_envs, 1), dtype=torch.int64) for name in ("start", "day")}
        self.state_spec = Composite(whole, held=Unbounded((num_envs, 1)), shape=[num_envs])
        self.observation_spec = self.state_spec.clone().set("observation", Unbounded((num_envs, 4)))
        self.action_spec = Bounded(-0.5, 0.5, (num_envs, 1))
        self.reward_spec = Unbounded((num_envs, 1))

    def option(self, start, day):
        """The price over the strike, and the call's value, delta and gamma."""
        now = start + day
        price = (self.close[now] / self.close[start]).float()
        spread = self.vix[now].float() / 100 * ((self.days - day) / 252).sqrt() + 1e-9
        d1 = price.log() / spread + spread / 2
        gamma = (-(d1**2) / 2).exp() / (price * spread * (2 * torch.pi) ** 0.5)
        return price, price * ndtr(d1) - ndtr(d1 - spread), ndtr(d1), gamma

    def observe(self, start, day, held):
        _, _, delta, _ = self.option(start, day)
        seen = [2 * delta - 1, 4 * delta * (1 - delta), 2 * day / self.days - 1, 5 * (held - delta)]
        entries = {"start": start, "day": day, "held": held, "observation": torch.cat(seen, -1)}
        return TensorDict(entries, self.batch_size)

    def _reset(self, tensordict=None):
        shape = (*self.batch_size, 1)
        start = torch.randint(len(self.close) - self.days, shape, generator=self.generator)
        return self.observe(start, 0 * start, torch.zeros(shape))

    def _step(self, tensordict):
        start, day = tensordict["start"], tensordict["day"]
        (price, call, delta, _), (later, marked, _, _) = (
            self.option(start, day + n) for n in (0, 1)
        )
        held = delta + tensordict["action"]
        paid = self.cost * price * (held - tensordict["held"]).abs()
        profit = 100 * (held * (later - price) - (marked - call) - paid)  # in percent of the strike
        after = self.observe(start, day + 1, held).set("profit", profit)
        after["reward"] = profit - self.risk_aversion / 2 * profit**2
        return after.set("done", day + 1 >= self.days)

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)


class HedgingTask(GenericTask):
    def baselines(self, env):
        def band(step):  # Whalley and Wilmott's: trade only to the edge of a band around the delta
            price, _, delta, gamma = env.option(step["start"], step["day"])
            width = (1.5 * env.cost * price * gamma**2 / (100 * env.risk_aversion)) ** (1 / 3)
            return step.set("action", (step["held"] - delta).clamp(-width, width))

        return {"delta": lambda step: step.set("action", 0 * step["held"]), "band": band}

    def metrics(self, steps):
        result = 100 * (steps["next", "profit"] * steps["mask"]).sum(1)
        return {"mean_bp": result.mean(), "deviation_bp": result.std()}
