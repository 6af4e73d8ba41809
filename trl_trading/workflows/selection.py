"""Policy selection: whether the policy that a fit keeps is worth its trading costs."""

import copy
from collections.abc import Callable, Sequence

from torchrl.envs import EnvBase

from trl_trading import keys, stats
from trl_trading.config.schema import Config, Selection
from trl_trading.envs import SequentialEpisodes, TradingEnv, Weights, derive
from trl_trading.envs.transformed import pipeline, trading_env, unwrap
from trl_trading.errors import UserError
from trl_trading.evaluation import Validation
from trl_trading.evaluation.runner import trade_episode
from trl_trading.losses import Algorithm, Offline, Student, Teacher
from trl_trading.policies import Policy, Specs
from trl_trading.stats.significance import mean_p_value
from trl_trading.transforms import AccountState, Overlay

_LEVEL = 0.025  # of the one-sided tests: a t-statistic of about 2
_SLOW_SPEED = 2.0  # a year: a slowed policy closes most of the gap to its target in six months
_COSTS = ("fee", "sell_fee", "min_fee", "spread", "impact")


def choose_selection(asked: Selection | None, env: EnvBase, algorithm: Algorithm) -> Selection:
    """Return `asked`, refusing a rule that cannot work. None gives "significant" where it can."""
    base = unwrap(env)
    if asked == "profitable" and not (
        isinstance(base, TradingEnv) and isinstance(base.scheme, Weights)
    ):
        raise UserError(
            "selection=profitable needs env=weights or env=risk, where an action of 0 is cash. "
            "Use selection=best or selection=last."
        )
    need = _unmet_need(env, algorithm)
    if asked == "significant" and need:
        raise UserError(f"selection=significant needs {need}. Use selection=best.")
    return asked or ("best" if need else "significant")


def _unmet_need(env: EnvBase, algorithm: Algorithm) -> str | None:
    """Say what slowing a policy down needs, if this run lacks it."""
    base, transforms = unwrap(env), pipeline(env)
    if not (isinstance(base, TradingEnv) and type(base.scheme) is Weights):
        return "env=weights"
    if not any(getattr(base.account, name) for name in _COSTS):
        return "trading costs, which slower trading would save"
    writers = [type(each) for each in transforms if keys.ACCOUNT in (each.out_keys or ())]
    if writers != [AccountState] or keys.ACCOUNT not in Specs.of(env).observations:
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


def describe_selection(config: Config, speeds: Sequence[float], kept_at: int | None) -> str:
    """Say which policy was kept, and why it does not trade at full speed, if it does not."""
    said = f"Kept the mean of {len(speeds)} policies"
    if kept_at is not None:
        said = f"Kept the policy from {kept_at:,} frames"
    said += ", fitted again with the validation period." if config.refit else "."
    if not (slowed := [each for each in speeds if each < 1]):
        return said
    who = "It" if len(speeds) == 1 else f"Each of {len(slowed)} of them"
    if not slowed[0]:
        return (
            f"{said} {who} holds cash, since it made no significant profit after costs even on the "
            "bars that it was fitted on. selection=last trades it anyway."
        )
    return (
        f"{said} {who} moves only {100 * slowed[0]:.2g}% of the way to its target at each "
        "decision, since faster trading did not do significantly better on validation. "
        "selection=best trades at full speed."
    )
