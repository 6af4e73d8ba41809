"""The names of TensorDict entries. B is the number of accounts and A the number of assets.

What `TradingEnv` emits is known at the close of `BAR`. A policy does not see those entries:
it sees the floating-point entries that transforms add.
"""

__all__ = ["ACTION", "ASSET", "BAR", "CASH", "EQUITY", "IS_INIT", "POSITION", "REWARD", "TRADABLE"]
__all__ += ["ADVANTAGE", "DRAW", "LOG_PROB", "VALUE", "VALUE_TARGET"]
ASSET = "asset"  # in an env whose copies each have one asset, its column in the bars
BAR = "bar"  # [B] int64, row of the bars whose close this is
CASH = "cash"  # [B, 1] float64, account currency
EQUITY = "equity"  # [B, 1] float64, cash plus positions at the close
POSITION = "position"  # [B, A] float64, units; negative is short
TRADABLE = "tradable"  # [B, A] bool, whether the asset has a price, and is in the universe
IS_INIT = "is_init"  # [B, 1] bool, whether this is an episode's first observation
OBSERVATION = "observation"  # [B, features], written by the `Flatten` transform
ACCOUNT = "account"  # [B, A, features], written by the `AccountState` transform
ACTION = "action"
REWARD = "reward"
DONE = "done"
TERMINATED = "terminated"
TRUNCATED = "truncated"
RESET = "_reset"
# Optional inputs of a step, all [B, A]. When ORDER is there, the action is not read.
ORDER = "order"  # float64, units to trade
ORDER_REASON = "order_reason"  # int64, a `ledger.Reason`
ORDER_STOP = "order_stop"  # float64, stop-loss as a fraction of the entry price
ORDER_TAKE = "order_take"  # float64, take-profit as a fraction of the entry price
ORDER_LIMIT = "order_limit"  # float64, the limit price
NO_ORDER = "no_order"  # bool, the positions that constraints must leave as they are

# Written by policies and losses.
DRAW = "draw"  # the sample behind an action, before it is squashed into the action's bounds
LOG_PROB = "log_prob"  # the log-probability of DRAW
LOC, LOG_SCALE, LOGITS = "loc", "log_scale", "logits"  # of the distribution that it came from
VALUE = "state_value"
ADVANTAGE = "advantage"
VALUE_TARGET = "value_target"
ACTION_VALUE = "action_value"  # a Q-value for each discrete choice
CHOSEN_VALUE = "chosen_action_value"
Q_VALUE = "state_action_value"
FLAT = "flat"  # all of an encoder's observations, concatenated
FEATURES = "features"  # a recurrent encoder's output
RNN_STATE = "memory"  # a recurrent encoder's state after this observation
PREVIOUS_RNN_STATE = "memory_before"  # its state before this observation
NOISE = "noise"  # the state of correlated exploration noise
STEPS = "steps_to_next_obs"  # how many steps an n-step transition spans
PRIORITY_WEIGHT = "priority_weight"  # corrects for prioritised sampling
IS_DEMONSTRATION = "is_demonstration"


LEDGER = (BAR, CASH, EQUITY, POSITION, TRADABLE)  # what an env on a market shows of its accounts
