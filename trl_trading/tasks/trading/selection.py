"""Policy selection: whether the policy that a fit keeps is worth its trading costs."""

import copy
from collections.abc import Callable

from torchrl.envs import EnvBase

from trl_trading import keys, stats
from trl_trading.envs import SequentialEpisodes, Weights, derive
from trl_trading.envs.account import SETTINGS
from trl_trading.envs.schemes import gives_targets
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Validation
from trl_trading.evaluation.runner import trade_episode
from trl_trading.experiment.config import Selection
from trl_trading.losses import Algorithm, Offline, Student, Teacher
from trl_trading.policies import Policy, Specs
from trl_trading.stats.significance import mean_p_value
from trl_trading.transforms import AccountState, Overlay
from trl_trading.utils.parts import overrides

_LEVEL = 0.025  # of the one-sided tests: a t-statistic of about 2
_SLOW_SPEED = 2.0  # a year: a slowed policy closes most of the gap to its target in six months


def choose_selection(selection: Selection | None, env: EnvBase, algorithm: Algorithm) -> Selection:
    """Refuse a `selection` that cannot work. None gives "significant" where that can."""
    if selection == "profitable" and not isinstance(trading_env(env).scheme, Weights):
        raise UserError(
            "selection=profitable needs env=weights or env=risk, where an action of 0 is cash. "
            "Use selection=best or selection=last."
        )
    need = _unmet_need(env, algorithm)
    if selection == "significant" and need:
        raise UserError(f"selection=significant needs {need}. Use selection=best.")
    return selection or ("best" if need else "significant")


def _unmet_need(env: EnvBase, algorithm: Algorithm) -> str | None:
    """Say what slowing a policy down needs, if this run lacks it."""
    base, transforms = trading_env(env), pipeline(env)
    if not (gives_targets(base.scheme) and type(base.scheme).targets is Weights.targets):
        return "env=weights"
    if not any(getattr(base.account, name) for name, its in SETTINGS.items() if its.per_trade):
        return "trading costs, which slower trading would save"
    writers = [each for each in transforms if keys.ACCOUNT in (each.out_keys or ())]
    as_it_is = [
        isinstance(each, AccountState) and not overrides(each, "observe") for each in writers
    ]
    if as_it_is != [True] or keys.ACCOUNT not in Specs.of(env).observations:
        return "a policy that sees transforms.account as it is"
    if any(isinstance(each, Overlay) or each.in_keys_inv for each in transforms):
        return "actions that no overlay or constraint changes"
    parts = (algorithm, *algorithm.terms.values())
    is_taught = any(isinstance(v, Teacher) for part in parts for v in vars(part).values())
    if is_taught or any(isinstance(each, Offline | Student) for each in parts):
        return "a loss with no teacher and no student"
    return None


def trading_speed(
    selection: Selection, policy: Policy, env: EnvBase, validation: Callable[..., object] | None
) -> float:
    """Return the `Policy.speed` that `selection` allows a policy that was trained on `env`."""
    if selection == "profitable":
        return float(_is_profitable(policy, env))
    if selection != "significant":
        return 1.0
    assert isinstance(validation, Validation)
    base, slow = trading_env(env), copy.deepcopy(policy)
    slow.leverage = base.account.leverage
    slow.speed = min(_SLOW_SPEED * base.decide_every / base.bars.bars_per_year, 1.0)
    gain = validation.rewards(policy) - validation.rewards(slow)
    return 1.0 if mean_p_value(gain.flatten().numpy(force=True)) < _LEVEL else slow.speed


def _is_profitable(policy: Policy, env: EnvBase) -> bool:
    """Whether the net excess return on the bars of the fit is significantly above zero."""
    single = derive(env, episodes=SequentialEpisodes(), num_envs=1, record=True)
    trade_episode(single, policy)
    base = trading_env(single)
    assert base.blotter is not None
    track = base.blotter.track()
    excess = stats.simple_returns(track.equity) - base.market.interest("cash_rate", track.rows)
    return mean_p_value(excess) < _LEVEL
