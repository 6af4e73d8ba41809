"""The one path of `orders`, `paper` and `trade`: reconcile, decide, check, record and execute."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from trl_trading import keys
from trl_trading.data import Bars, clock
from trl_trading.data.calendar import is_calendar_interval
from trl_trading.data.periods import row_at
from trl_trading.envs.episodes import CalendarSchedule
from trl_trading.errors import UserError
from trl_trading.experiment.build import env_classes
from trl_trading.experiment.experiment import Experiment
from trl_trading.live import checks, metadata, store, timing
from trl_trading.live.checks import Allowed
from trl_trading.live.splits import find_revisions
from trl_trading.live.store import AccountHeader
from trl_trading.live.update import Executor, Update
from trl_trading.utils.options import counted

log = logging.getLogger(__name__)


class LiveAccount:
    """One call on an account. The caller holds the lock, if the executor stores anything.

    Args:
        path: its file; None for an account that exists for this call alone.
        allowed: the doubts that the user has answered. With None, the orders are for no real
            account, so the data is used as it is.
        take_over: allow a policy or settings that are new to the account.
        start: the time at which a new account starts; by default the newest bar.

    Attributes:
        update: the account at the newest bar, after `advance`.
        metadata: its metadata from then on.
    """

    update: Update

    def __init__(
        self,
        experiment: Experiment,
        executor: Executor,
        path: Path | None,
        allowed: Allowed | None,
        take_over: bool = False,
        start: str | None = None,
    ) -> None:
        env_classes(experiment.config.env)  # which refuses any other kind of env
        self.executor, self.path, self.allowed = executor, path, allowed
        self._may_take_over, self._start = take_over, start
        self.head, self.tables = None, dict[str, pd.DataFrame]()
        if path is not None:
            self.head, self.tables = metadata.read_account(path, experiment.saved, *executor.tables)
            if (has_broker := bool(store.broker_facts(path))) and not executor.is_broker:
                raise UserError(
                    f"{path} is a broker account. Use `trade`, which sends nothing unasked."
                )
            if self.head is not None and executor.is_broker and not has_broker:
                raise UserError(f"{path} is a paper account. Use `paper`, or name a new file.")
            if self.head is not None:
                experiment = metadata.account_policy(experiment, self.head, path, take_over)
        self.experiment, self.config = experiment, experiment.config
        self._is_paper = path is not None and not executor.is_broker

    def advance(self, covering: bool = False) -> None:
        """Decide on the newest bar. If the executor stores, record that and execute it.

        Args:
            covering: refuse data that does not cover all of the account's life.
        """
        executor = self.executor
        self._read()
        if covering and not self.is_covered:
            first = self.metadata["first"]
            raise UserError(
                f"The baselines of out= need the bars from {first}. Use data with those."
            )
        problems = self._decide()
        if problems and executor.is_broker and not executor.stores:
            executor.warnings += [
                f"With send=true, this would stop the orders. {p}" for p in problems
            ]
            problems = []
        if executor.stores and not problems and executor.cancel_replaced(self.update):
            problems = self._decide()  # on what those orders have left
        if problems:
            said = "No order was sent." if executor.is_broker else "There are no orders."
            raise UserError(f"{said} {' '.join(problems)}")
        if executor.stores:
            self._record()
            executor.execute()
        self._describe()

    def review(self) -> None:
        """Bring the account to the newest bar in memory alone, whatever a check would say."""
        self._read()
        self._decide()
        self._describe()

    @property
    def is_covered(self) -> bool:
        """Whether the data reaches back to the account's start."""
        return pd.Timestamp(self.metadata["first"]) >= self.update.bars.times[0]

    def _read(self) -> None:
        """Load the bars that have closed, and find where the account goes on from."""
        experiment, head, path = self.experiment, self.head, self.path
        takes_over = False
        if head is not None and path is not None:
            takes_over = metadata.is_take_over(experiment, path, head, self._may_take_over)
            if self._start not in (None, head.metadata["start"], first := head.metadata["first"]):
                raise UserError(
                    f"{path} started at {first}. Leave start= out, or name a new account."
                )
            self._start = head.metadata["start"]
        bars = experiment.bars if self.allowed is None else metadata.newest_bars(experiment)
        bars = metadata.account_bars(bars, experiment.saved, head, takes_over)
        time = self.executor.connect(self.config, bars, head is None)
        zone = self.config.data.get("timezone") or self.config.env.get("timezone")
        self._age = time.now - timing.closed_in_utc(bars, zone)[-1]
        calendar = self._calendar(bars)
        bars = timing.on_calendar(bars, calendar)
        closed_at = timing.closed_in_utc(bars, zone)
        bars = self._finished(bars, timing.count_finished(bars, closed_at, time))
        closed_at = closed_at[: len(bars)]
        self._age, digest = time.now - closed_at[-1], _digest_of_newest(bars)
        self._answered = self._answered_now(bars)
        if head is not None and not takes_over:
            self._reconsider(head, bars, digest)
        first = len(bars) - 1
        if self.head is None and self._start is not None:
            first = row_at(bars, self._start, "start")
        if first == len(bars):
            newest = bars.label(-1)
            raise UserError(f"start={self._start} is after the newest bar, {newest}. Lower it.")
        self.update = Update(
            experiment, path, self.head, self.tables, bars, closed_at, first, takes_over
        )
        self._set_metadata()
        self.metadata |= {"calendar": calendar, "newest_bar": digest}
        self.metadata["drop_suspects"] = self.config.data.get("drop_suspects")

    def _calendar(self, bars: Bars) -> str | None:
        """Name the exchange whose holidays end the account's weeks or months early."""
        every, known = self.config.env["decide_every"], self.head and self.head.metadata["calendar"]
        if bars.calendars or self.allowed is None or not is_calendar_interval(every):
            return None
        if known or (self._is_replay(bars) and self._start):  # which must equal the back-test
            return known or None
        if name := timing.find_calendar(bars, every):
            self.executor.notes.append(
                f"The data has the holidays of data.calendar={name}, which is used."
            )
        return name

    def _is_replay(self, bars: Bars) -> bool:
        return self._is_paper and timing.staleness(bars, self._age) is not None

    def _finished(self, bars: Bars, count: int) -> Bars:
        """Leave out the unfinished bars, for an account that can wait for them."""
        self._unfinished = ""
        if count == len(bars) or (self.head and self.head.last >= bars.times[count]):
            return bars
        said = f"The bar at {bars.label(count)} is unfinished"
        zone = " If the data's times are not in UTC, set data.timezone." * (
            not clock.are_dates(bars.times)
        )
        if self.path is None:
            self._unfinished = f"{said}, so its price is not its close.{zone}"
            return bars
        if count < 2:
            raise UserError(
                f"{said}, and too few bars have closed before it. Check the data's times.{zone}"
            )
        log.warning(f"{said}, so the data is used up to the one before.{zone}")
        return bars.head(count)

    def _answered_now(self, bars: Bars) -> tuple[str, ...]:
        """Return the assets whose jumps this call, and no earlier one, has declared real."""
        before = self.head.metadata if self.head else self.experiment.saved.config.data
        is_new = self.config.data.get("drop_suspects") != before.get("drop_suspects")
        return bars.unscreened if is_new else ()

    def _reconsider(self, head: AccountHeader, bars: Bars, digest: str) -> None:
        """Go back to before the newest decision, if its bar was repaired and it sent nothing."""
        is_repaired = bars.times[-1] == head.last and head.metadata["newest_bar"] not in (
            None,
            digest,
        )
        if is_repaired and self._is_paper and head.previous is None:
            # Starting again would hide a change in the bars before it, as to another asset's.
            adjustments, changed = find_revisions(self.tables["bars"], bars)
            is_repaired = not adjustments and not (changed["time"] < head.last).any()
        if is_repaired and self.executor.retract(head.last):
            before = head.previous and replace(head.previous, metadata=head.metadata)
            tables = self.tables.items() if before else ()
            self.head = before
            self.tables = {k: v[v["time"] <= before.last].copy() for k, v in tables if before}
            self.executor.notes.append("The newest bar has changed, so it is decided on again.")

    def _set_metadata(self) -> None:
        update, head, is_broker = self.update, self.head, self.executor.is_broker
        if head is None:
            self.metadata = metadata.first_metadata(
                self.experiment, update.bars, update.first, self._start
            )
            if is_broker:  # whose first positions are another's
                self.metadata["handover"] = str(update.bars.times[-1])
        elif update.takes_over:
            decides = bool(update.new_bars) or not is_broker
            self.metadata, said = metadata.taken_over(self.experiment, head, update.bars, decides)
            self.executor.notes.append(said)
        else:
            self.metadata = dict(head.metadata)

    def _decide(self) -> list[str]:
        """Reconcile and decide. Return a sentence for each reason to place no order."""
        update, executor = self.update, self.executor
        update.prepare(executor.session_class)
        executor.reconcile(update)
        update.run(executor)
        breaches = executor.plan(update)
        return [] if self.allowed is None else [*self._problems(self.allowed), *breaches]

    def _problems(self, allowed: Allowed) -> list[str]:
        update, bars, found = self.update, self.update.bars, []
        stale = timing.staleness(bars, self._age)
        if stale and not (allowed.stale or self._is_paper):
            found.append(f"{stale} Download newer bars, or add allow_stale=true.")
        if not (update.new_bars or self.executor.has_unsent()):
            return found
        suspects = checks.suspect_bars(bars, update.first_new, self._answered)[:3]
        if not allowed.suspect and (doubts := suspects + self.executor.split_doubts()):
            split = " For a split that the prices do not adjust for, set data.drop_suspects=true."
            found.append(
                f"The data is suspect: {'; '.join(doubts)}.{split * bool(suspects)} Correct that "
                "or, if all is right, run this once with allow_suspect=true."
            )
        if not allowed.partial and self._unfinished:
            found.append(
                f"{self._unfinished} Ask again once it has closed, or add allow_partial=true."
            )
        if allowed.partial or not (update.new_bars and update.latest):
            return found
        lacking, missing = (
            [*checks.late_fields(update.session)],
            checks.missing_assets(update.session),
        )
        # In a replay, a few gaps are history. Half of the assets at once are a broken download.
        if missing and (2 * len(missing) >= len(bars.assets) or not self._is_replay(bars)):
            lacking.append(f"the bar at {bars.label(-1)} lacks {', '.join(missing[:10])}")
        if lacking:
            found.append(
                f"The data is incomplete: {'; '.join(lacking)}. Complete it or, to decide without "
                "that, add allow_partial=true."
            )
        return found

    def _record(self) -> None:
        update, head = self.update, self.head
        if self.path is None or not (rows := self.executor.rows(update)):
            return
        # A decision can be made again, unless the call has also changed what came before it.
        is_plain = update.new_bars and not update.takes_over
        if not is_plain or any(each.name == "adjustments" for each in rows):
            self.metadata["newest_bar"] = None
        previous = head if self.metadata["newest_bar"] else None
        new = AccountHeader(self.metadata, update.bars.times[-1], update.snapshot, previous)
        store.write(self.path, new, head.last if head else None, rows, self.executor.write)

    def _describe(self) -> None:
        """Add the notes and the warnings about the newest bar."""
        update, notes, warnings = self.update, self.executor.notes, self.executor.warnings
        session, base, state = update.session, update.env, update.env.state
        stale = timing.staleness(update.bars, self._age)
        if stale and not (self.allowed and self.allowed.stale and self._is_paper):
            warnings.append(stale)
        warnings += [self._unfinished] if self._unfinished else []
        warnings += checks.out_of_range(session.env, session.step)
        if self.allowed is None:
            warnings += [f"The data is incomplete: {text}." for text in checks.late_fields(session)]
        notes.append(
            f"At the close of {base.bars.close_label(-1)} the account is worth "
            f"{state.equity.item():,.2f}, with {state.cash.item():z,.2f} in cash."
        )
        if isinstance(base.schedule, CalendarSchedule) and not session.places_orders:
            period = "month" if str(base.decision_interval).endswith("M") else "week"
            every = f"env.decide_every={base.decision_interval}"
            notes.append(f"With {every}, the policy next decides on the last bar of a {period}.")
        elif not session.decides:
            wait = base.decide_every - int(state.bar - session.step[keys.BAR])
            notes.append(f"The policy next decides in {counted(wait, 'bar')}.")
        if state.halted.item():
            notes.append("A rule or ruin has ended it, so it only closes what it holds.")
        market = base.market
        if (is_idle := market.listed[-1] & ~market.tables.live[-1].astype(bool)).any():
            idle = ", ".join(np.array(update.bars.assets)[is_idle])
            notes.append(f"No price on that bar, so untradable: {idle}.")


def _digest_of_newest(bars: Bars) -> str:
    values = np.nan_to_num([bars.array(name)[-1] for name in sorted(bars.fields)], nan=-np.inf)
    return hashlib.sha256(values.tobytes()).hexdigest()
