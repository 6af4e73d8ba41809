#!/bin/sh
# Does PPO beat a rule of one's own, or a gradient-boosted model? One sweep, and one table.
# `strategy=none` trains the policy. The rule is in own_rule.py, and `boosted` in conf/strategy.
set -e
examples=$(dirname "$0")
export PYTHONPATH="$examples${PYTHONPATH:+:$PYTHONPATH}"
trl-trading train -m --config-dir "$examples/conf" strategy=own_rule.breakout,boosted,none \
    env.short=true frames=20000 out=runs/contest
trl-trading compare runs=runs/contest
