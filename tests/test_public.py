"""Programs written against a release keep working, so `public.txt` only ever grows.

It has a line for each command, config option and Python name. `2:fee=` is an optional third
argument, `fee=` is one by name alone, and `.fee` is an attribute or a method.
"""

from pathlib import Path

import pytest

from docs import surface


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
