"""Programs written against a release keep working, so `public.txt` only ever grows.

It has a line for each command, config option and Python name. `2:fee=` is an optional third
argument, `fee=` is one by name alone, and `.fee` is an attribute or a method.
"""

import warnings
from importlib import import_module
from pathlib import Path

import pytest

from docs import surface
from tests.helpers import bars_of
from tests.losses.parts import market
from trl_trading import aliases, envs, losses

RENAMED = [
    ("trl_trading.envs", "Broker", "AccountConfig"),
    ("trl_trading.envs", "Pieces", "SequentialEpisodes"),
    ("trl_trading.losses", "Recipe", "Algorithm"),
    ("trl_trading.losses", "Replayer", "OffPolicyLearner"),
    ("trl_trading.losses", "Term", "AuxiliaryLoss"),
    ("trl_trading.losses", "TermLoss", "AuxiliaryLossModule"),
]


def pairs(facts):
    return {(subject, word) for subject, words in facts.items() for word in ["", *words]}


@pytest.fixture(scope="module")
def pinned():
    lines = Path(__file__).with_name("public.txt").read_text().splitlines()
    return pairs({s: words.split() for s, _, words in (line.partition(" |") for line in lines)})


@pytest.fixture(scope="module")
def present():
    return pairs(surface.facts())


def test_nothing_public_is_lost(pinned, present):
    assert sorted(pinned - present) == [], "This breaks users' programs. Put it back."


def test_nothing_becomes_public_unseen(pinned, present):
    assert sorted(present - pinned) == [], "Make it private, or add it to public.txt for good."


def test_every_alias_has_a_test_here():
    names = [(package, *pair) for package, names in aliases.NAMES.items() for pair in names.items()]
    assert sorted(names) == RENAMED
    assert aliases.ARGUMENTS == {"broker": "account", "recipe": "algorithm"}


@pytest.mark.parametrize(("package", "released", "current"), RENAMED)
def test_a_released_name_is_the_current_class_without_a_warning(package, released, current):
    module = import_module(package)
    with warnings.catch_warnings(action="error"):
        assert getattr(module, released) is getattr(module, current)
    assert released in module.__all__


@pytest.mark.filterwarnings("error")
def test_broker_still_names_an_envs_account():
    env = envs.TradingEnv(bars_of([10] * 4), broker=envs.Broker(cash=700), episodes=envs.Pieces())
    assert env.reset()["cash"].item() == env.broker.cash == 700
    assert envs.derive(env, broker=envs.Broker(cash=300)).reset()["cash"].item() == 300


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scheme", "short", "long"), [(envs.Positions, 3, 2), (envs.Brackets, 10, 6)]
)
def test_broker_still_names_the_account_that_a_scheme_is_prepared_for(scheme, short, long):
    # Shorts add one level to flat and long, and four entries to hold, close and four long entries.
    prices = market().base_env.market
    specs = (scheme().prepare(prices, broker=envs.Broker(short=each)) for each in (True, False))
    assert [spec.n for spec in specs] == [short, long]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [losses.Learner, losses.OffPolicyLearner])
def test_recipe_still_names_a_learners_algorithm(kind):
    built, algorithm = losses.DDPG().learner(market()), losses.DDPG(lr=0.25)
    learner = kind(recipe=algorithm, policy=built.policy, loss=built.loss)
    assert learner.recipe is learner.algorithm is algorithm
