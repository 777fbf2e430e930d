"""Synthetic negatives, and the probes in a reward model's summary."""

import numpy as np
import pytest

from rlhf import RewardConfig, RewardModel, RewardTrainer, Split
from rlhf.config import SharedConfig
from rlhf.data.records import Comparison, Reply
from rlhf.data.tally import Tally
from rlhf.evaluation.accuracy import Pairs
from rlhf.evaluation.reward_probes import explained_by_length
from rlhf.rewards.negatives import WithNegatives, negatives
from rlhf.rewards.preference_groups import preference_groups
from tests import tiny
from tests.conftest import FAST

ANSWER = "Open the settings page first. Then press reset."


def vote(prompt, *texts, ranks=(1, 2)):
    return Comparison(prompt, tuple(map(Reply, texts)), ranks)


def over_seeds(*votes):
    """Each kind of negative for the first vote, with all the texts that it takes."""
    groups, texts = list(preference_groups(votes, None, Tally())), {}
    for seed in range(40):
        assert negatives(groups, 0, seed) == negatives(groups, 0, seed)
        for kind, text in negatives(groups, 0, seed).items():
            texts.setdefault(kind, set()).add(text)
    return texts


def test_a_chat_reply_is_emptied_repeated_cut_in_mid_sentence_and_swapped():
    texts = over_seeds(vote(tiny.user("a"), "No.", ANSWER, ranks=(2, 1)), vote(tiny.user("b"), "It is blue.", "Red."))
    starts = {"Open the", "Open the settings", "Open the settings page", "Open the settings page first"}
    assert starts - {"Open the"} <= texts.pop("cut_off") <= starts | {"Open the settings page first. Then"}
    assert texts == {
        "empty": {""},
        "repeated": {"Open the settings page first. Then press reset. Then press reset. Then press reset."},
        "off_topic": {"It is blue."},
    }


def test_raw_text_is_only_emptied_and_repeated_and_a_short_reply_is_not_cut():
    assert over_seeds(vote("a", ANSWER, "No."), vote("b", "It is blue.", "Red.")).keys() == {"empty", "repeated"}
    assert over_seeds(vote(tiny.user("a"), "Yes.", "No.")) == {"empty": {""}, "repeated": {"Yes. Yes. Yes."}}


def test_no_negative_is_a_real_reply_to_its_prompt():
    first = vote(tiny.user("a"), "Yes.", "", "Yes. Yes. Yes.", "No.", ranks=(1, 2, 3, 4))
    others = (
        vote(tiny.user("b"), "Yes.", "No."),
        vote(tiny.user("c"), "No.", "Yes."),
        vote(tiny.user("a"), "Sure.", "Hm"),
    )
    assert over_seeds(first, *others) == {}


def test_a_tie_an_even_split_and_a_silent_winner_have_none():
    prompt = tiny.user("a")
    assert over_seeds(vote(prompt, ANSWER, "No.", ranks=(1, 1))) == {}
    assert over_seeds(vote(prompt, ANSWER, "No."), vote(prompt, "No.", ANSWER)) == {}
    assert over_seeds(vote(prompt, "", ANSWER)) == {}


def test_each_negative_loses_to_the_preferred_reply_with_a_fraction_of_the_votes_weight(model):
    rows = [{"prompt": tiny.user("red"), "replies": [{"text": "bad"}, {"text": "tea"}], "ranks": [2, 1], "weight": 2}]
    trainer = RewardTrainer(model(), rows, RewardConfig(split=Split(0, 0)))
    group = WithNegatives(trainer.splits.train, trainer.encoder, 0.25, seed=0)[0]
    texts = [trainer.encoder.tokenizer.decode(each.ids).partition("assistant\n")[2].strip() for each in group.sequences]
    wins = {(texts[win.winner], texts[win.loser]): win.weight for win in group.wins}
    assert wins == {("tea", "bad"): 2, ("tea", ""): 0.5, ("tea", "tea tea tea"): 0.5}


@pytest.fixture(scope="module")
def trained(sft, tmp_path_factory):
    """Without and with negatives, on votes for the shorter reply: the result, its scorer, and the held-out groups."""
    rows = [
        {
            "prompt": row["question"],
            "chosen": f"{tiny.WORDS[2 + n % 10]} tea",
            "rejected": f"owl map fig {row['answer']}",
        }
        for n, row in enumerate(tiny.questions(160))
    ]

    def train(**settings):
        config = RewardConfig(epochs=3, split=Split(0.1, 0.2), **FAST | settings)
        trainer = RewardTrainer(sft().model, rows, config, output=tmp_path_factory.mktemp("reward"))
        result = trainer.train()
        return result, RewardModel(result.model, config=SharedConfig(precision="fp32")), trainer.splits.held_out

    return train(synthetic_negatives=0), train()


def scores_of(scorer, groups):
    """[groups, 3]: the chosen reply's, the rejected one's and an empty one's."""
    return np.array([scorer([each.prompt] * 3, [*(reply.text for reply in each.replies), ""]) for each in groups])


def test_the_summary_says_how_often_the_preferred_reply_beats_a_negative(trained):
    for result, scorer, groups in trained:
        chosen, _, empty = scores_of(scorer, groups).T
        probe = result.negatives["empty"]
        assert (probe["accuracy"], probe["pairs"]) == (pytest.approx(np.mean(chosen > empty)), len(groups))
        assert probe["low"] <= probe["accuracy"] <= probe["high"] and result.accuracy > 0.9
        assert f"empty {probe['accuracy']:.0%}" in " ".join(result.findings())


def test_negatives_put_an_empty_reply_last(trained):
    without, with_them = (np.mean(scores_of(scorer, groups).argmin(1) == 2) for _, scorer, groups in trained)
    assert without < 0.2 and with_them > 0.7


def test_the_summary_says_how_much_length_explains(trained):
    """Against a least-squares fit, with each pair in both orders."""
    result, scorer, groups = trained[0]
    chosen, rejected, _ = scores_of(scorer, groups).T
    roots = np.sqrt([len(each.replies[1].text) - len(each.replies[0].text) for each in groups])
    correlation = np.corrcoef([*roots, *-roots], [*(rejected - chosen), *(chosen - rejected)])[0, 1]
    assert result.explained_by_length == pytest.approx(correlation**2, abs=1e-3)
    assert f"Length explains {result.explained_by_length:.0%}" in " ".join(result.findings())


@pytest.mark.parametrize(
    ("lengths", "scores", "explained"),
    [([4, -9], [-1, 1.5], 1), ([4, 4], [1, -1], 0), ([1, 0], [1, 1], 0.5), ([0, 0], [1, 2], None), ([], [], None)],
)
def test_what_length_explains_by_hand(lengths, scores, explained):
    ones = np.ones(len(scores))
    assert explained_by_length(Pairs(ones, np.array(scores), np.array(lengths), ones, ones)) == explained
