import random

import evalica
import pandas
import pytest

from rlhf.data.records import Comparison, Reply
from rlhf.ratings.label_summary import LabelSummary


def vote(prompt, texts, ranks, annotator=None):
    return Comparison(prompt, tuple(map(Reply, texts)), ranks, annotator)


def quality(votes):
    summary = LabelSummary()
    for each in votes:
        summary.add(each)
    return summary.quality()


def test_counts_worked_by_hand():
    found = quality(
        [
            vote("p", ["a", "bb"], (1, 2)),
            vote("p", ["bb", "a"], (2, 1)),  # the same vote, turned round
            vote("p", ["bb", "ccc"], (1, 2)),
            vote("p", ["ccc", "a"], (1, 2)),  # closes a cycle
            vote("q", ["a", "bb"], (1, 2)),
            vote("q", ["a", "bb"], (2, 1)),  # a contradiction
            vote("r", ["a", "bb"], (1, 1)),
            vote("s", ["a", "b", "c", "d"], (1, 2, 3, 4)),
        ]
    )
    assert (found.prompts, found.votes, found.pairs, found.ties) == (4, 8, 11, 1)
    assert (found.duplicates, found.contradictions, found.cycles) == (1, 1, 1)
    assert (found.first_wins, found.longer_wins, found.alpha) == (10 / 12, 2 / 6, None)


def test_alpha_matches_evalica_and_the_careless_labeller_is_named():
    chance, votes, table = random.Random(0), [], {}
    for unit in range(60):
        truth = chance.choice([(1, 2), (2, 1), (1, 1)])
        for n, name in enumerate(chance.sample(["m1", "m2", "m3", "m4", "careless"], chance.randint(1, 5))):
            ranks = chance.choice([(1, 2), (2, 1)]) if name == "careless" else truth
            table.setdefault(unit, {})[name] = ranks[0] - ranks[1]
            step = -1 if n % 2 else 1
            votes.append(vote(str(unit), ["x", "y"][::step], ranks[::step], name))
    found = quality(votes + votes[:9])
    assert found.alpha == pytest.approx(evalica.alpha(pandas.DataFrame(table)).alpha)
    assert [labeller.name for labeller in found.least_agreeing] == ["careless"]


def test_listing_the_winner_first_does_not_hide_agreement():
    votes = [vote(str(unit), "xy", (1, 2), name) for unit in range(10) for name in ("m1", "m2")]
    assert quality(votes).alpha == 1
