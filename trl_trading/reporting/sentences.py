"""A result in sentences: what happened, what it cost, what would undo it, and what to try."""

import pandas as pd

from trl_trading.data import clock
from trl_trading.data.quality import QualityIssue, coverage_issues, describe_bars
from trl_trading.envs.market import Market
from trl_trading.evaluation.comparison import Comparison
from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.reporting.blocks import Notice
from trl_trading.reporting.tables import RETURN, format_value, plain_reason, reportable_stress
from trl_trading.stats.metrics import MIN_RETURNS
from trl_trading.utils.options import counted

_LINES = {  # of the change in equity, each with its sign
    "price_gain": ("price moves", 1),
    "costs": ("trading costs", -1),
    "roll_costs": ("roll costs", -1),
    "interest": ("interest", 1),
    "borrow": ("borrow fees", 1),
    "funding": ("funding", 1),
}
_NAMED_ASSETS = 6
_LOW_EXPOSURE = 0.05
_RELIABLE, _MIN_TRIALS = 0.8, 8  # the share and the number of trials that must agree on a direction
_REMEDIES = {  # by the reason why an order did not fill
    "no_short": "Set env.short=true to allow short sales.",
    "lot_size": "Raise env.cash, or lower env.lot_size.",
    "min_trade": "Raise env.cash, or lower env.min_trade or env.min_fee.",
    "no_trade_band": "Lower env.no_trade_band.",
    "volume": "Check the volume column, or raise env.max_volume_share.",
    "cash": "Raise env.cash.",
    "no_price": "Look for gaps with `trl-trading data`.",
}
_UNTRIED = {  # for a policy, by the key that is to change
    "env.fee": "Check the costs in force. If no signal pays for them, holding cash is right.",
    "loss": "Try loss=pathwise, which needs fewer frames.",
    "env.short": "If the market fell during training, a long-only policy learns to stay out. Try "
    "env.short=true.",
    "data": "Train the same settings on data=planted, which has a known signal. If the policy "
    "trades there, the settings can learn.",
}
_ADVICE = {
    "policy": (
        "Train for longer, with frames=.",
        "See the policy's actions and orders with `trl-trading inspect`, and run= its folder.",
    ),
    "strategy": (
        "Check that the strategy returns weights as fractions of equity, so that 0.5 is half.",
        "Use more history, or a shorter look-back. A strategy holds cash until it has weights.",
    ),
    "actions": (
        "Check that the actions file has the units of the action scheme. With env=weights, 0.5 is "
        "half of equity.",
    ),
}


def describe_times(times: pd.Index) -> str:
    first, last = map(clock.label, times[[0, -1]])
    return f"One bar, {first}" if first == last else f"{first} to {last}, {len(times):,} bars"


def describe_period(result: Result) -> str:
    times, names = describe_times(result.equity.index), result.weights.columns
    assets = ", ".join(names) if len(names) <= _NAMED_ASSETS else f"{len(names):,} assets"
    if len(result.equity) == 1:
        return f"{times}, of {assets}."
    return f"{times} at {result.bars_per_year:,.0f} a year, of {assets}."


def describe_market(market: Market) -> str:
    """Describe the bars' span, and the assets that lack some bars."""
    bars = market.bars
    revived = [asset for asset, flag in zip(bars.assets, market.revived, strict=True) if flag]
    title = "Closed out in gaps longer than env.delist_after, but trading again"
    issues = (*coverage_issues(bars), QualityIssue(title, revived))
    return "\n".join([f"Data: {describe_bars(bars)}.", *(str(i) for i in issues if i.cases)])


def result_sentences(result: Result) -> list[str]:
    """Summarise the metrics table in sentences, and count the cut, forced and unfilled orders."""
    total = result.metrics["total_return"]
    if result.trades.empty:
        said = ["The agent never traded."]
    else:
        lead = total[AGENT] - total[MARKET]
        outcome = "level with" if abs(lead) < 5e-5 else "ahead of" if lead > 0 else "behind"
        fills = counted(len(result.trades), "fill")
        said = [f"The agent ended {outcome} buy-and-hold, after {fills}."]
    if (stress := reportable_stress(result)) and stress["tracks_buy_and_hold"]:
        beta = format_value(result.metrics["beta"][AGENT], "{:.2f}")
        said.append(f"The agent is only buy-and-hold in disguise, at {beta} times the size.")
    cut = result.trades["reason"][result.trades["reason"] != "order"]
    for what, reasons in (
        ("Changed or forced fills", cut),
        ("Not filled", _unfilled_reasons(result)),
    ):
        if len(reasons):
            counts = (f"{plain_reason(str(k))} ({n:,})" for k, n in reasons.value_counts().items())
            said.append(f"{what}: {', '.join(counts)}.")
    return said


def _unfilled_reasons(result: Result) -> pd.Series:
    return result.unfilled["reason"].replace("lot_size", "less than a lot")


def advice(result: Result) -> list[Notice]:
    """Say what to try if the agent never traded or hardly invested, over enough bars to tell."""
    exposure, is_idle = result.metrics["exposure"][AGENT], result.trades.empty
    # Positions that open and close within a bar leave no exposure at its close.
    is_active = exposure >= _LOW_EXPOSURE or result.metrics["turnover"][AGENT] > (
        _LOW_EXPOSURE * result.bars_per_year
    )
    if len(result.excess) < MIN_RETURNS or is_active:
        return []
    blocked = [
        f"{counted(count, 'order')} did not fill: {plain_reason(str(reason))}. "
        f"{_REMEDIES[str(reason)]}"
        for reason, count in result.unfilled["reason"].value_counts().items()
        if reason in _REMEDIES and count > len(result.trades)
    ]
    share = format_value(exposure, "{:.1%}")
    what = "never traded" if is_idle else f"hardly invested, at a mean exposure of {share}"
    untried = result.untried if result.agent_kind == "policy" else ()
    usual = [
        *(text for key, text in _UNTRIED.items() if key in untried),
        *_ADVICE[result.agent_kind],
    ]
    return [Notice("advice", f"What to try: the agent {what}.", blocked or usual)]


def direction_sentences(found: Explanation) -> list[str]:
    """Say which way the weights follow each of the main inputs, and how reliably."""
    said = []
    main = found.importance[found.importance > found.importance.max() / 4][:3]
    for name, (rises, falls, trials) in found.directions.loc[main.index].iterrows():
        agree, ends = max(rises, falls), found.curves[str(name)]["weight"].iloc[[0, -1]]
        if agree < max(_RELIABLE * trials, _MIN_TRIALS) or ends.is_monotonic_increasing == (
            rises < falls
        ):
            said.append(f"It reacts to `{name}`, but {trials} trials show no steady direction.")
        else:
            said.append(
                f"It buys when `{name}` is {'high' if rises > falls else 'low'}: that held in "
                f"{agree} of {trials} trials. From low values to high ones, the mean weight goes "
                f"from {ends.iloc[0]:z.1%} to {ends.iloc[1]:z.1%}."
            )
    trial = "A trial trades a part of the period again, with that input shuffled."
    return [*said, trial] if said else []


def cost_sentences(result: Result) -> list[str]:
    """State the costs in force, and how the agent's change in equity adds up."""
    own, equity = result.metrics.T[AGENT], result.equity[AGENT]
    if equity.nunique() == 1 or pd.isna(own.get("price_gain")):
        return [result.cost_summary]
    lines = [
        f"{name} {sign * own[key]:+z,.0f}"
        for key, (name, sign) in _LINES.items()
        if own[key] or key in ("price_gain", "costs")
    ]
    change, gross = equity.iloc[-1] - equity.iloc[0], format_value(own["gross_return"], RETURN)
    return [
        result.cost_summary,
        f"Equity changed by {change:+z,.0f}: {', '.join(lines)}. Before all costs and financing, "
        f"the return was {gross}.",
    ]


def sharpe_sentences(result: Result) -> list[str]:
    verdict = result.verdict
    if not verdict.sharpe_interval or verdict.probabilistic_sharpe is None:
        return []
    (low, high), chance = verdict.sharpe_interval, verdict.probabilistic_sharpe
    likely = "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"
    return [
        f"The 90% confidence interval of the agent's Sharpe ratio is {low:.2f} to {high:.2f}. The "
        f"probability that the true ratio is above zero is {likely}."
    ]


def stress_sentences(result: Result) -> list[str]:
    if not (stress := reportable_stress(result)):
        return []
    edge, random = result.metrics["alpha"][AGENT], stress["random"]
    scale, unit = (result.years, "in all") if result.is_short else (1, "a year")
    now, late = (
        format_value(v and v * scale, RETURN) for v in (edge, stress["edge_one_bar_later"])
    )
    said = [
        f"The agent's Sharpe ratio beats {random['beaten']} of {random['count']} random policies "
        "with about its turnover and exposure.",
        f"With every fill one bar later, alpha goes from {now} to {late} {unit}.",
    ]
    within_a_bar = 2 * result.trades.duplicated(["time", "asset"]).mean()
    if within_a_bar > 0.25:
        said = [
            "Many of the agent's trades open and close within a bar. The random and the delayed "
            "accounts cannot copy such trades, so their figures are no fair match."
        ]
    if result.verdict.exposures:
        said.insert(0, "These stress figures are against buy-and-hold alone.")
    if stress["extra_fee"] is None:
        return [*said, "There is no positive alpha for higher fees or impact to take away."]
    if (fee := stress["break_even_fee"]) is None:
        said.append(f"Alpha falls to zero if fees rise by {stress['extra_fee']:.2g}.")
    else:
        said.append(f"Alpha falls to zero at env.fee={fee:.3g}.")
    if (capital := stress["break_even_capital"]) is None:
        return [*said, "The capacity is unknown, because market impact needs volume data."]
    capital = float(f"{capital:.2g}")
    return [*said, f"Market impact takes all of the alpha at a capital of about {capital:,.0f}."]


def search_sentences(found: Comparison) -> list[str]:
    def chance(value: float | None) -> str:
        return format_value(value, "{:.2f}")

    unfinished = f"Unfinished or damaged, but counted as trials: {', '.join(found.unfinished)}."
    return [
        *([unfinished] if found.unfinished else []),
        f"The best config's best run has a validation Sharpe ratio of {found.runs['sharpe'][0]:.2f}"
        f". By luck alone, the best of {found.trials} would have about {found.best_by_luck:.2f}.",
        "Deflated Sharpe ratio (the probability that the run's true ratio is above that): "
        f"{chance(found.deflated_sharpe)}.",
        "Hansen's SPA p-value (how often luck gives some run such an alpha): "
        f"{chance(found.spa_p_value)}.",
        "Probability of back-test overfitting (that the best run on half of the validation period "
        f"is below the median on the rest): {chance(found.pbo)}.",
    ]
