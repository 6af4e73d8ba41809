"""What an account records of its policy and its settings, and how another policy takes over."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.screening import JumpError
from trl_trading.errors import UserError
from trl_trading.experiment import migrations
from trl_trading.experiment.code import code_digests, edited, named_parts
from trl_trading.experiment.config import Config, changed_keys, run_identity
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.policy_folder import SavedPolicy, aligned_bars, limit_assets
from trl_trading.live import store
from trl_trading.live.store import AccountHeader
from trl_trading.utils.storage import FORMAT

log = logging.getLogger(__name__)
_FIXED = (
    "env.futures",
    "env.multiplier",
    "env.currency",
)  # these say what the account's numbers mean


def open_experiment(
    run: PathLike, overrides: Sequence[str], account: Path | None, takes_over: bool = False
) -> Experiment:
    """Open a run with all of its data, and the `env` and `transforms` that an account stores.

    A new policy that takes over brings its own instead.
    """

    def for_account(config: Config) -> Config:
        config = replace(config, data=config.data | ({"end": None} if "end" in config.data else {}))
        saved = SavedPolicy.open(os.fspath(run))
        if account is None or (head := read_account(account, saved)[0]) is None:
            return config
        is_new = takes_over and _is_another(head.metadata, saved)
        return config if is_new else replace(config, **head.metadata["settings"])

    if account is not None:  # which may already store what an earlier call added
        overrides = [
            f"+{word}" if word.startswith(("+transforms.", "+env.")) else word for word in overrides
        ]
    return Experiment.open(run, overrides, upgrade=for_account)


def _is_another(metadata: dict[str, Any], saved: SavedPolicy) -> bool:
    """Whether a policy is not the account's. Runs of one rule differ in their settings alone."""
    before, now = metadata["run_settings"], _run_settings(saved)
    return saved.digest != metadata["policy"] or any(now.get(k, v) != v for k, v in before.items())


def _run_settings(saved: SavedPolicy) -> dict[str, Any]:
    settings = run_identity(saved.config, None, []).items()
    return {k: v for k, v in settings if k.startswith(("env.", "transforms.", "strategy."))}


def read_account(
    path: Path, saved: SavedPolicy, *tables: str
) -> tuple[AccountHeader | None, dict[str, pd.DataFrame]]:
    """Read an account's header, in today's format, and these tables."""
    head, found = store.read(path, *tables)
    if head is not None:
        own = saved.earlier(head.metadata["policy"]) or saved
        known = (own.config.data, own.digest, own.record, own.code)
        head = replace(head, metadata=migrations.account(head.metadata, *known))
    return head, found


def account_policy(
    experiment: Experiment, head: AccountHeader, path: Path, take_over: bool
) -> Experiment:
    """Keep the policy that the account has, if the run has trained further.

    Code that was edited after the training may trade if it takes over, or if it has done so.
    """
    saved, digest = experiment.saved, head.metadata["policy"]
    if not take_over and digest != saved.digest and (earlier := saved.earlier(digest)):
        log.warning(
            f"The run has trained on since {path} began, and the account keeps the policy that it "
            "began with. To trade the newer one, run this once with take_over=true."
        )
        saved = earlier
    code = _acting_code(experiment)
    if (names := edited(saved.code, code)) and (take_over or digest == saved.digest):
        warning = f"{names[0]} was edited after the run was trained and audited."
        saved = replace(saved, code=saved.code | code, warnings=[*saved.warnings, warning])
    return experiment.replace(saved=saved)


def _acting_code(experiment: Experiment) -> dict[str, str]:
    groups = ("task", "env", "transforms", "policy", "strategy")
    return code_digests(named_parts(*(getattr(experiment.config, name) for name in groups)))


def newest_bars(experiment: Experiment) -> Bars:
    """Load the bars. A jump on the newest may yet be a spike, so it is left to the checks."""
    try:
        return experiment.bars
    except JumpError as error:
        if not error.is_newest:
            raise
        return error.bars


def account_bars(
    bars: Bars, saved: SavedPolicy, head: AccountHeader | None = None, takes_over: bool = False
) -> Bars:
    """Limit the bars to the policy's assets, or to an account's."""
    bars = aligned_bars(bars, saved)
    if head is None:
        return bars
    assets = head.metadata["assets"]
    if not takes_over or len(assets) == len(bars.assets) == 1:
        return limit_assets(bars, assets, "The account")
    if lacking := [asset for asset in assets if asset not in bars.assets]:
        raise UserError(
            f"The new policy does not trade {', '.join(lacking)}, as the account does. Train it on "
            "all of the account's assets, or start a new account."
        )
    return bars


def account_metadata(experiment: Experiment) -> dict[str, Any]:
    """Return what only a take-over changes, in the form that JSON reads back."""
    config = experiment.config
    settings = run_identity(config, None, []).items()
    return {
        "policy": experiment.saved.digest,
        "run_settings": _run_settings(experiment.saved),
        "code": _acting_code(experiment),
        "settings": {"env": config.env, "transforms": config.transforms},
        "identity": {
            k: v for k, v in settings if k.startswith(("env.", "transforms.", "the transforms"))
        },
    }


def first_metadata(
    experiment: Experiment, bars: Bars, row: int, start: str | None = None
) -> dict[str, Any]:
    """Return the metadata of an account that starts at `row`."""
    first: dict[str, Any] = {"assets": bars.assets, "start": start, "first": bars.label(row)}
    record = experiment.saved.record
    first |= {"trained_until": record.end_on(bars), "warnings": record.warnings}
    first |= {"format": FORMAT, "earlier": [], "handover": None}
    return account_metadata(experiment) | first


def is_take_over(experiment: Experiment, path: Path, head: AccountHeader, allowed: bool) -> bool:
    """Return whether the policy, its code or its settings are new. Refuse that unasked."""
    before, now = head.metadata, account_metadata(experiment)
    changed = changed_keys(before["identity"], now["identity"])
    if fixed := [key for key in changed if key in _FIXED]:
        was = before["identity"][fixed[0]]
        raise UserError(f"{path} has {fixed[0]}={was} for good. Keep that, or start a new account.")
    remedy = "run this once with take_over=true"
    if (is_another := _is_another(before, experiment.saved)) and not allowed:
        raise UserError(f"{path} is traded by another policy. Give its own run, or {remedy}.")
    if (names := edited(before["code"], now["code"])) and not allowed:
        raise UserError(
            f"{names[0]}, or code that it uses, has been edited since {path} last used it. "
            f"Restore it, or {remedy}."
        )
    if changed and not allowed:
        was = before["identity"][changed[0]]
        raise UserError(f"{path} has {changed[0]}={was}. Leave that as it is, or {remedy}.")
    return bool(changed or names) or is_another


def taken_over(
    experiment: Experiment, head: AccountHeader, bars: Bars, decides: bool = True
) -> tuple[dict[str, Any], str]:
    """Return an account's metadata after a take-over at the newest bar, and a sentence about it.

    Args:
        decides: false if the old policy's decision on that bar stands.
    """
    before, now = head.metadata, account_metadata(experiment)
    metadata = before | now | {"assets": bars.assets}
    # The returns so far stay in the account's result, and so do the doubts about them.
    record = experiment.saved.record
    metadata["warnings"] = [*dict.fromkeys([*before["warnings"], *record.warnings])]
    metadata["handover"] = str(bars.times[-1] + pd.Timedelta(0 if decides else 1, "us"))
    metadata["earlier"] = [*before["earlier"], [before["policy"], bars.label(-1)]]
    # The account's past stays out of sample if the new policy has seen none of the bars it trades.
    end, unseen = record.end_on(bars), bars.times[-1] + bars.bar_size
    if end is not None and pd.Timestamp(end) > unseen:
        metadata["trained_until"] = end
    said = f"The policy takes over {'at' if decides else 'after'} {bars.label(-1)}"
    changes = [
        f"{key} from {before['identity'][key]} to {now['identity'][key]}"
        for key in changed_keys(before["identity"], now["identity"])
        if key not in ("env.cash", "env.holdings")
    ]
    return metadata, f"{said}, and changes {'; '.join(changes)}." if changes else f"{said}."
