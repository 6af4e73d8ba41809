"""The one trading env."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars, Period
from trl_trading.data.currencies import in_currency
from trl_trading.envs.account import ORDER_KEYS, AccountConfig, Orders
from trl_trading.envs.blotter import Blotter
from trl_trading.envs.copying import deep_copy
from trl_trading.envs.episodes import (
    CalendarSchedule,
    EpisodePlan,
    Episodes,
    RandomEpisodes,
    make_schedule,
    warn_if_copied,
)
from trl_trading.envs.market import Market
from trl_trading.envs.rules import Rule
from trl_trading.envs.schemes import ActionScheme, Weights, gives_targets
from trl_trading.envs.simulator import make_ledger, open_accounts, starting_holdings
from trl_trading.errors import OptionError, UserError
from trl_trading.ledger import History, Kind, Ledger, State, Targets
from trl_trading.ledger.types import HALTED, equity_divisor
from trl_trading.utils.internals import unchecked_tensordict
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Interval, checked

_PERIOD_NAMES = {"train": "training", "valid": "validation"}
_BYTES_PER_POSITION = 200  # for the ledger's tensors during a step
_HOLD = Targets(torch.zeros(()), Kind.HOLD)
_OUT_OF_BARS = "An account has run out of bars. Reset the accounts that are done."
_HOOKS = ("extra_cost", "step", "_step", "_reset", "trade", "run", "observe", "orders")
_opened: ContextVar[list["TradingEnv"] | None] = ContextVar("opened", default=None)


@contextmanager
def watching_resets() -> Iterator[list["TradingEnv"]]:
    """Gives a list of every env that starts an episode in this context."""
    found: list[TradingEnv] = []
    token = _opened.set(found)
    try:
        yield found
    finally:
        _opened.reset(token)


@dataclass(frozen=True)
class Needs:
    """What a transform needs from its env. `a | b` meets the needs of both.

    Attributes:
        history: the number of bars that must come before the first decision.
        cause: the option that needs that history, for messages.
        stops: whether accounts must keep entry prices, stop-losses and take-profits.
        volatility: a yearly target, which a result must meet or say why it does not.
    """

    history: int = 0
    cause: str = ""
    stops: bool = False
    volatility: float | None = None

    def __or__(self, other: "Needs") -> "Needs":
        longer = other if other.history > self.history else self
        stops, volatility = self.stops or other.stops, self.volatility or other.volatility
        return Needs(longer.history, longer.cause, stops, volatility)


@checked
class TradingEnv(EnvBase):
    """`num_envs` accounts that trade `bars`, stepped together.

    A step takes an action at a bar's close and moves on `decide_every` bars. Its reward is the
    simple return on equity. Running out of bars is `truncated`; ruin, or a rule that ends the
    account, is `terminated`. `trl_trading.keys` lists the entries.

    A subclass may write `extra_cost`, or override a step. It is then stepped bar by bar wherever it
    is used, so its constructor must pass `**kwargs` on.

    Args:
        period: the bars to trade; all of them by default.
        scheme: how an action becomes orders; `Weights()` by default.
        account: cash, costs and limits; `AccountConfig()` by default.
        episodes: where accounts start; `RandomEpisodes()` by default.
        decide_every: a number of bars, or a duration such as "1h" to decide on the hour. That
            needs a row for every bar of the hour; `make_env` adds those that a file lacks.
            "1w" and "1M" decide on the last bar of each week or month.
        record: keep a `blotter` of every close and order since the last reset.
        shared: for `replace` alone, which passes on a market and a ledger that are already built.
    """

    batch_locked = True
    _previews = False
    origin: Any = None  # from `make_env`: its `config`, and its `bars` unless they were passed
    _unused_scheme: ActionScheme
    _blotter: Blotter | None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__signature__ = _signature(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        vars(made)["_arguments"] = args, kwargs
        return made

    def __init__(
        self,
        bars: Bars,
        period: Period | None = None,
        *,
        scheme: ActionScheme | None = None,
        account: AccountConfig | None = None,
        rules: Sequence[Rule] = (),
        episodes: Episodes | None = None,
        num_envs: Count = 1,
        decide_every: Count | Interval = 1,
        device: torch.device | str = "cpu",
        seed: int = 0,
        record: bool = False,
        shared: tuple[Market, Ledger | None] | None = None,
    ) -> None:
        size = num_envs * (len(bars.assets) + 2) * _BYTES_PER_POSITION
        require_memory(size, f"env.num_envs={num_envs}", "Lower it.")
        super().__init__(device=device, batch_size=[num_envs])
        self.stated_account = account = account or AccountConfig()
        self.bars = bars = in_currency(bars, account.currency, account.futures)
        self.period = period = period or Period.whole(bars)
        if not 0 <= period.start <= period.stop <= len(bars):
            raise UserError(
                f"The period {period.name!r} has the rows from {period.start} to {period.stop}, "
                f"but there are {len(bars)} bars. Make it with split(bars) or Period.whole(bars)."
            )
        # Each env has its own copy, so that what a scheme remembers stays in one env.
        self.__dict__["_unused_scheme"] = deep_copy(scheme or Weights())
        self.scheme = deep_copy(self._unused_scheme)
        self._account = self.stated_account.on(bars)
        self.rules = tuple(rules)
        self.episodes = episodes or RandomEpisodes()
        self.num_envs, self.record, self.decision_interval = num_envs, record, decide_every
        self.schedule = make_schedule(bars, decide_every)
        self.decide_every = self.schedule.every
        self.market, ledger = shared or (Market(bars, self.account, self.device), None)
        self.ledger = ledger or make_ledger(
            self.market, self.account, self.rules, self.scheme.whole_shares
        )
        self._holdings = starting_holdings(self.market, self.account)
        self._own_rules = [rule for rule in self.rules if type(rule).ends is not Rule.ends]
        self._blotter = None
        self._given_targets: Targets | None = None
        self.is_extended = any(getattr(type(self), n) is not getattr(TradingEnv, n) for n in _HOOKS)
        # The runs of the latest step, each with the accounts that it moved, or None for all.
        self.histories: list[tuple[History, Tensor | None]] = []
        self.needs = Needs(stops=self.scheme.brackets)
        self.carries_over = False  # a reset then observes the accounts as they are
        self.starts_new = True  # false if an episode continues an account that is older
        self.has_traded = False
        self._seed, self._is_reseeded = seed, False
        self._generator = torch.Generator().manual_seed(seed)
        self._state: State | None = None
        self._bars_left = 0
        self._any_halted = False
        self._no_flags = torch.zeros(4, num_envs, 1, dtype=torch.bool, device=self.device)
        self._make_specs()
        self.framework_attributes = {*vars(self), "framework_attributes", "plan", "_previews"}

    def __repr__(self) -> str:
        bars, period, usual = self.bars, self.period, vars(AccountConfig())
        assets = ", ".join([*bars.assets[:5], *["..."] * (len(bars.assets) > 5)])
        span = f"{bars.label(min(period.start, len(bars) - 1))} to {bars.label(period.stop - 1)}"
        options = {"num_envs": self.num_envs, "decide_every": self.decision_interval}
        options |= {k: v for k, v in vars(self.stated_account).items() if v != usual[k]}
        said = ", ".join(f"{k}={v!r}" for k, v in (options | self.own_arguments).items())
        scheme = type(self.scheme).__name__
        return f"{type(self).__name__}([{assets}], {period.name}: {span}, {scheme}, {said})"

    @property
    def own_arguments(self) -> dict[str, Any]:
        """What a subclass was given beyond the arguments of `TradingEnv`."""
        args, kwargs = self._arguments
        parameters = _signature(type(self)).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        given = dict(zip(names, args, strict=False)) | kwargs
        return {name: value for name, value in given.items() if name not in _PARAMETERS}

    @property
    def account(self) -> AccountConfig:
        """The settings in force. New ones take effect from the next step."""
        return self._account

    @account.setter
    def account(self, account: AccountConfig) -> None:
        fixed = ("short", "leverage", "futures", "multiplier", "currency")
        if changed := [
            n for n in fixed if getattr(account.on(self.bars), n) != getattr(self._account, n)
        ]:
            raise UserError(
                f"An env's {changed[0]} shapes its actions, and cannot change. Make a new env."
            )
        other = self.replace(account=account)
        names = ("stated_account", "_account", "market", "ledger", "_holdings")
        self.__dict__.update({name: vars(other)[name] for name in names})

    @property
    def blotter(self) -> Blotter | None:
        """Every close and every order since the last reset, if the env records."""
        if self._blotter is not None and self.is_extended:
            self._blotter.settle(self.state)
        return self._blotter

    def extra_cost(self, before: State, after: State) -> Tensor | None:
        """Return the `[B, 1]` money that a subclass charges for a step between these states."""
        return None

    def replace(self, **changes: Any) -> "TradingEnv":
        """A new env like this one, but for the constructor arguments given."""
        names = "bars period rules episodes num_envs device record"
        arguments = {name: getattr(self, name) for name in names.split()}
        arguments["account"] = self.stated_account
        arguments |= {"decide_every": self.decision_interval, "scheme": self._unused_scheme}
        if not changes.keys() & {"bars", "account", "device"}:
            is_same = not changes.keys() & {"scheme", "rules"}
            arguments["shared"] = (self.market, self.ledger if is_same else None)
        arguments["seed"] = self._seed
        try:
            env = type(self)(**self.own_arguments | arguments | changes)
        except TypeError as error:
            if type(self) is TradingEnv:
                raise
            raise UserError(
                f"{type(self).__name__} cannot be made again for another period: {error}. Let its "
                "constructor take **kwargs, and pass them on to TradingEnv's."
            ) from error
        env._is_reseeded, env.origin = "seed" in changes, self.origin
        return env

    @property
    def can_run(self) -> bool:
        """Whether `run` can take many decisions at once, and skip no code of the user's."""
        return gives_targets(self.scheme) and not (self._own_rules or self.is_extended)

    @property
    def bars_left(self) -> int:
        """The bars until the first account reaches the end of its episode."""
        return self._bars_left

    def provide(self, needs: Needs) -> None:
        """Meet these needs too, in the episodes that start from now on."""
        if (merged := self.needs | needs) != self.needs:
            self.needs = merged
            self.__dict__.pop("plan", None)

    @property
    def state(self) -> State:
        """The accounts as they are now."""
        if self._state is None:
            raise UserError("The env has no accounts yet. Call reset() first.")
        return self._state

    def get_state(self) -> TensorDict:
        """Everything that `set_state` needs to go on from here, cut off from any gradient."""
        accounts = {name: v.detach() for name, v in self.state._asdict().items() if v is not None}
        return TensorDict(accounts=accounts, generator=self._generator.get_state())

    def set_state(self, saved: TensorDictBase) -> None:
        self._generator.set_state(saved["generator"].cpu())
        self.restart(State(**saved["accounts"].to(self.device)))

    def detach(self) -> None:
        """Cut the accounts off from any gradient."""
        self._state = self.state.map(Tensor.detach)

    def may_be_done(self) -> bool:
        """Whether any episode has ended."""
        return self._any_halted or not self._bars_left

    def adopt(self, state: State) -> None:
        """Continue from these accounts, which are the env's own with some change."""
        self.__dict__.update(
            _state=state,
            _bars_left=int((state.end - state.bar).min()),
            _any_halted=bool(state.halted.any()),
        )

    def restart(self, state: State) -> None:
        """Continue from other accounts, with a new blotter."""
        self.adopt(state)
        self.__dict__["_blotter"] = Blotter(self.market, state) if self.record else None

    def state_in(self, tensordict: TensorDictBase) -> State:
        """The accounts of any `[B]` steps of this env, as far as their entries tell."""
        names = (keys.BAR, keys.CASH, keys.POSITION, keys.TRADABLE, keys.EQUITY)
        bar, cash, position, tradable, equity = map(tensordict.get, names)
        price, running = self.market.close[bar], torch.zeros_like(cash, dtype=torch.int64)
        return State(bar, bar, cash, position, price, tradable, equity, equity, equity, running)

    def orders(self, tensordict: TensorDictBase) -> Orders:
        """The orders that a step with `tensordict` would place."""
        if tensordict.get(keys.ORDER, None) is not None:
            return Orders(*(tensordict.get(key, None) for key in ORDER_KEYS))
        action = self._action(tensordict)
        orders = self.scheme.orders(action, self.state)
        if self.record:
            orders = orders._replace(reason=self.scheme.explain(action, self.state))
        return orders

    def trade(self, orders: Orders | Targets | None) -> State:
        """Place orders, or none, and move on to the next decision. This is all that a step does."""
        before = self.state
        state = self._move(orders.targets() if isinstance(orders, Orders) else orders)
        if self.is_extended and (cost := self.extra_cost(before, state)) is not None:
            if cost.shape != state.cash.shape:
                raise UserError(
                    f"{type(self).__name__}.extra_cost gives the shape {list(cost.shape)}. Return "
                    "one number for each account, as [B, 1]."
                )
            self.adopt(state._replace(cash=state.cash - cost, equity=state.equity - cost))
        return self.state

    def step_with(self, step: TensorDictBase, targets: Targets) -> TensorDictBase:
        """Take a whole step, with these targets in place of an action. Return the next step."""
        self.__dict__["_given_targets"] = targets
        try:
            return step.exclude(keys.ACTION).update(
                self._step(step.set(keys.ACTION, targets.value))
            )
        finally:
            self.__dict__["_given_targets"] = None

    def as_stepped(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a step's input as a subclass's `_step` would pass it on, and take no step."""
        if type(self)._step is TradingEnv._step:
            return tensordict
        state, self.__dict__["_previews"] = self.state, True
        try:
            self._step(tensordict.clone())
        except _Reached as reached:
            return reached.args[0]
        finally:
            self.__dict__["_previews"] = False
            self.adopt(state)
        raise UserError(f"{type(self).__name__}._step places no orders. Let it call super()._step.")

    def require_as_made(self) -> None:
        """Refuse a subclass's setting that has changed, since `replace` would not keep it."""
        made = self.replace() if self.own_arguments else self
        for name in self.own_arguments:
            if isinstance(now := getattr(self, name, None), int | float | str) and now != getattr(
                made, name
            ):
                raise UserError(
                    f"{type(self).__name__}.{name} has changed since the env was made, and would "
                    f"be lost. Make a new env with {name}={now!r}."
                )

    def _move(self, orders: Targets | None) -> State:
        self.histories.clear()
        if isinstance(self.schedule, CalendarSchedule):
            return self._trade_to_period_end(orders, self.schedule)
        bars = min(self.decide_every, self._bars_left) or 1
        if not self._own_rules:
            self.histories.append((self.run(orders, bars), None))
            return self.state
        for bar in range(bars):
            self.histories.append((self.run(None if bar else orders, 1), None))
            self._apply_own_rules()
        return self.state

    def places_orders(self, bar: Tensor) -> Tensor:
        """`[..., B, 1]`: whether a decision on these `[..., B]` rows counts.

        On a calendar schedule, it does at the end of a period and on a new account's first bar.
        """
        if not isinstance(self.schedule, CalendarSchedule):
            return torch.ones_like(bar, dtype=torch.bool).unsqueeze(-1)
        is_first = (bar == self.state.end - self.plan.length) & self.starts_new
        return (self.market.tensor(self.schedule.due[bar.numpy(force=True)]) | is_first)[..., None]

    def _trade_to_period_end(self, targets: Targets | None, schedule: CalendarSchedule) -> State:
        """Move each account to its own next decision, since months differ in their bars."""
        rows, ends = (each.numpy(force=True) for each in self.state[:2])
        left = np.minimum(schedule.following[rows], ends) - rows
        if not left.any():
            raise UserError(_OUT_OF_BARS)
        if targets is not None:
            targets = targets.where(self.places_orders(self.state.bar))
        while left.any():
            bars = 1 if self._own_rules else int(left[left > 0].min())
            if left.all():
                self.histories.append((self.run(targets, bars, bars), None))
            else:
                self._run_some(targets, bars, self.market.tensor(np.flatnonzero(left)))
            self._apply_own_rules()
            targets, left = None, (left - bars).clip(min=0)
        return self.state

    def _run_some(self, targets: Targets | None, bars: int, chosen: Tensor) -> None:
        state = self.state
        if self.record:
            raise UserError("Accounts that record must start on the same bar. Set num_envs=1.")
        own = _HOLD if targets is None else targets.of_accounts(chosen, state.position.shape)
        moved, history = self.ledger.run(state.map(lambda each: each[chosen]), own, bars, bars)
        pairs = zip(state, moved, strict=True)
        self.adopt(State(*(a if a is None else a.index_copy(0, chosen, b) for a, b in pairs)))  # type: ignore[arg-type]
        self.histories.append((history, chosen))

    def _apply_own_rules(self) -> None:
        for rule in self._own_rules:
            state = self.state
            if (ends := rule.ends(state)) is not None and ends.any():
                halted = state.halted.masked_fill(ends & (state.halted == 0), rule.reason)
                self.__dict__.update(_state=state._replace(halted=halted), _any_halted=True)

    def run(self, targets: Targets | None, bars: int, every: int | None = None) -> History:
        """Move on by `bars` in one call of the ledger, with the next targets on `every` bar."""
        state = self.state
        if bars > self._bars_left:
            raise UserError(_OUT_OF_BARS)
        if (
            targets is not None
            and targets.limit is not None
            and self._account.order_type != "limit"
        ):
            raise UserError("The orders have limit prices. Set env.order_type=limit.")
        every = every or self.decide_every
        blotter = self.blotter
        state, history = self.ledger.run(state, targets or _HOLD, bars, every, self.record)
        if blotter is not None:
            blotter.add(history)
        # Not by assignment, which on a module takes as long as the ledger.
        self.__dict__.update(
            _state=state,
            _bars_left=self._bars_left - bars,
            _any_halted=bool(np.count_nonzero(history.arrays.totals[HALTED, bars])),
            has_traded=True,
        )
        return history

    def __getstate__(self) -> dict[str, Any]:
        # As it is, the generator would go to a worker as shared memory that nothing keeps alive.
        generator = self._generator.get_state().numpy()
        return {**super().__getstate__(), "_generator": generator, "histories": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        generator = torch.Generator().set_state(torch.tensor(state["_generator"]))
        super().__setstate__(state | {"_generator": generator})

    def _action(self, tensordict: TensorDictBase) -> Tensor:
        """Return the action. TorchRL's actors give one asset's choice without its axis."""
        action, shape = tensordict.get(keys.ACTION, None), self._action_shape
        if action is None:
            raise UserError("The step has no 'action'. Give the policy that out_key.")
        return action.view(shape) if action.ndim == 1 and len(action) == shape.numel() else action

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if torch.compiler.is_compiling():  # the ledger is compiled already, and is no graph
            return torch.compiler.disable(TradingEnv._step)(self, tensordict)
        if self._previews:
            raise _Reached(tensordict)
        before, scheme = self.state, self.scheme
        if self._given_targets is not None:
            state = self.trade(self._given_targets)
        elif gives_targets(scheme) and tensordict.get(keys.ORDER, None) is None:
            state = self.trade(
                scheme.targets(self._action(tensordict), before.tradable, before.bar)
            )
        else:
            state = self.trade(self.orders(tensordict))
        first, done, terminated, truncated = self._no_flags.clone().unbind()
        if self.may_be_done():
            terminated, truncated = state.halted > 0, (state.bar >= state.end).unsqueeze(-1)
            done = terminated | truncated
        entries = {
            keys.REWARD: simple_return(before.equity, state.equity),
            keys.IS_INIT: first,
            keys.DONE: done,
            keys.TERMINATED: terminated,
            keys.TRUNCATED: truncated,
        }
        return self.observe(entries)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if self.carries_over and self._state is not None:
            chosen = torch.ones_like(self._state.halted, dtype=torch.bool)
        else:
            asked = None if tensordict is None else tensordict.get(keys.RESET, None)
            chosen = self._open(asked, self.__dict__.pop("given_start", given_start(tensordict)))
        flags = (keys.DONE, keys.TERMINATED, keys.TRUNCATED)
        entries = {flag: torch.zeros_like(chosen) for flag in flags}
        return self.observe(entries | {keys.IS_INIT: chosen.clone()})

    def _open(self, chosen: Tensor | None, start: Tensor | None) -> Tensor:
        """Start new episodes for the chosen accounts, or for all. Returns which, as `[B, 1]`."""
        plan = self.plan
        if (watcher := _opened.get()) is not None:
            watcher.append(self)
        if plan.random and self._state is None and not self._is_reseeded:
            warn_if_copied(self._seed)
        if plan.random:
            picks = torch.randint(len(plan.starts), self.batch_size, generator=self._generator)
        else:
            picks = torch.arange(self.num_envs) % len(plan.starts)
        first, last = max(self.period.start, self.needs.history), self.period.stop - 1
        if start is not None and not ((start >= first) & (start < last)).all():
            raise UserError(f"An episode of this env can start on the bars {first} to {last - 1}.")
        bar = (torch.from_numpy(plan.starts)[picks] if start is None else start).to(self.device)
        state = open_accounts(self.market, self.account, bar, plan.length, self.needs.stops)
        if start is not None:
            state = state._replace(end=state.end.clamp_max(last))
        if chosen is None or self._state is None:
            self.restart(state)
            return torch.ones_like(state.halted, dtype=torch.bool)
        chosen = chosen.reshape(-1, 1)
        picked: Any = (_pick(chosen, *pair) for pair in zip(state, self._state, strict=True))
        self.restart(State(*picked))
        return chosen

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._generator.manual_seed(seed)
            self._seed, self._is_reseeded = seed, True

    def observe(self, entries: dict[str, Tensor]) -> TensorDict:
        state = self.state
        entries[keys.BAR], entries[keys.TRADABLE] = state.bar, state.tradable
        entries[keys.CASH], entries[keys.EQUITY] = state.cash, state.equity
        entries[keys.POSITION] = state.position
        return unchecked_tensordict(entries, self.batch_size, self.device)

    @cached_property
    def plan(self) -> EpisodePlan:
        """The episodes, once the transforms have said how much history they need."""
        history, cause = self.needs.history, self.needs.cause
        period, bars = self.period, self.bars
        first, last = max(period.start, history), period.stop - 1
        first = self.schedule.first_from(first) if first <= last else first
        name = _PERIOD_NAMES.get(period.name, period.name)
        if last - first + 1 < (fewest := self.episodes.min_bars):
            needs = f"{cause} needs {history} earlier bars and" if history else "trading needs"
            lower = f", or lower {cause}" if history > 0 and fewest > 1 else ""
            raise UserError(
                f"Too few bars: the {name} period ends on bar {period.stop} of {len(bars)}, but "
                f"{needs} {'two' if fewest > 1 else 'one'} to trade on. Use more history{lower}."
            )
        if not self.market.listed[first, self._holdings != 0].all():
            raise OptionError(
                "holdings",
                f" has an asset with no price yet at {bars.label(first)}, where the {name} "
                "period starts. Take it out, or start later.",
            )
        is_given = getattr(self.episodes, "episode_bars", None)
        every = self.schedule.multiple if is_given else self.decide_every
        plan = self.episodes.plan(bars, first, last, every)
        return plan._replace(starts=self.schedule.aligned(plan.starts, plan.random))

    def _make_specs(self) -> None:
        accounts, assets = self.num_envs, len(self.bars.assets)

        def money(width: int) -> Unbounded:
            return Unbounded((accounts, width), dtype=torch.float64)

        def flags(width: int) -> Categorical:
            return Categorical(2, (accounts, width), dtype=torch.bool)

        def composite(specs: dict[str, Any]) -> Composite:
            return Composite(specs, shape=self.batch_size).to(self.device)

        self.observation_spec = composite(
            {
                keys.BAR: Categorical(len(self.bars), (accounts,)),
                keys.CASH: money(1),
                keys.EQUITY: money(1),
                keys.POSITION: money(assets),
                keys.TRADABLE: flags(assets),
                keys.IS_INIT: flags(1),
            }
        )
        action = self.scheme.prepare(self.market, self.account).to("cpu")
        action = action.expand(accounts, *action.shape)
        self._action_shape = action.shape
        self.action_spec = composite({keys.ACTION: action})
        self.reward_spec = composite({keys.REWARD: Unbounded((accounts, 1), dtype=torch.float32)})
        ends = (keys.DONE, keys.TERMINATED, keys.TRUNCATED)
        self.done_spec = composite({key: flags(1) for key in ends})


class _Reached(Exception):
    """Ends a subclass's step where it reaches the base class's."""


def _signature(cls: type) -> inspect.Signature:
    """Return the constructor's signature, which `inspect` would take from TorchRL's metaclass."""
    return inspect.signature(MethodType(cls.__init__, cls))  # type: ignore[misc]


TradingEnv.__signature__ = _signature(TradingEnv)
_PARAMETERS = _signature(TradingEnv).parameters


def given_start(tensordict: TensorDictBase | None) -> Tensor | None:
    """Return the `[B]` bars that a caller of `reset` asks for. A finished step has none."""
    if tensordict is None or keys.RESET in tensordict or keys.BAR not in tensordict:
        return None
    has_ended = tensordict.get(keys.DONE, torch.tensor(False)).any()
    return None if has_ended else tensordict.get(keys.BAR).reshape(-1).long()


def simple_return(before: Tensor, after: Tensor) -> Tensor:
    """Return the env's own reward, in float32, from the equity before and after a step."""
    return ((after - before) / equity_divisor(before)).clamp_min(-1).float()


def _pick(chosen: Tensor, new: Tensor | None, old: Tensor | None) -> Tensor | None:
    if new is None or old is None:
        return new
    return torch.where(chosen if new.ndim == 2 else chosen[:, 0], new, old)
