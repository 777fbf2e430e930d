"""Any number of policies on held-out prompts: who wins, how sure that is, and what their replies are like."""

import gc
import os
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from rlhf.console import working
from rlhf.data.encoding import Passage
from rlhf.data.formats.base import FIRST, SECOND, TIE
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data, read_prompts
from rlhf.data.records import Candidates, Comparison, Prompt, Reply
from rlhf.data.splits import split_key
from rlhf.data.tally import Tally
from rlhf.engine.policy import Policy
from rlhf.engine.sampler import Sample
from rlhf.errors import UserError
from rlhf.evaluation.answers import measured, reply_text
from rlhf.evaluation.compared import Compared, Standing, asking_in_words
from rlhf.evaluation.config import CompareConfig, JudgeConfig
from rlhf.evaluation.intervals import mean_interval
from rlhf.evaluation.judges import JudgeLike, judge_of
from rlhf.evaluation.judges.base import Judge, Verdict
from rlhf.evaluation.lineup import Lineup
from rlhf.evaluation.traits import Row, columns_of, means_of, with_traits
from rlhf.evaluation.wins import WinRate, win_rate
from rlhf.models.folders import read_notes
from rlhf.ratings.leaderboard import RatingConfig, rate
from rlhf.ratings.votes import votes_in
from rlhf.rewards.model import RewardModel
from rlhf.stored import seen_by, stages_behind

RANKS = {1.0: FIRST, 0.5: TIE, 0.0: SECOND}


def compare(
    models: Sequence[str | os.PathLike],
    prompts: Data,
    judge: JudgeLike,
    config: CompareConfig | None = None,
    judge_config: JudgeConfig | None = None,
) -> Compared:
    """Every model answers the same prompts, and the judge decides between each two. The first is the baseline."""
    if isinstance(models, str | os.PathLike) or not models:
        raise UserError("compare takes a list of models: Hub names or folders.")
    config, tally = config or CompareConfig(), Tally()
    lineup, asked = Lineup(models, config, config.chat), judge_of(judge, judge_config or JudgeConfig())
    toxic = RewardModel(config.toxicity_model, label="toxic", reply_only=True) if config.toxicity else None
    kept, ids = lineup.fitting(_held_out(prompts, lineup, asked, config, tally), tally)
    asked.probe(kept[0])

    samples = config.samples or 1
    asking = [prompt for prompt in kept for _ in range(samples)]
    rows = _answers(lineup, asking, ids, samples)
    gc.collect()  # the policies, before the judge loads
    replies, pairs = [[row["reply"] for row in each] for each in rows], list(combinations(range(len(rows)), 2))
    judged = dict(zip(pairs, asked.verdicts(asking, replies, pairs), strict=True))
    verdicts = [
        _record(prompt, tuple(Reply(replies[at][n], lineup.names[at]) for at in pair), each[n], asked.name)
        for n, prompt in enumerate(asking)
        for pair, each in judged.items()
    ]
    votes = list(votes_in(verdict for verdict in verdicts if isinstance(verdict, Comparison)))
    if pairs and not votes:
        raise UserError(f"the judge {asked.name} gave no verdict: {asking_in_words(asked.account())}")

    standings = []
    for at, name in enumerate(lineup.names):
        wins = _wins(judged[0, at], replies[at], replies[0], asking) if at else None
        figures = _traits(rows[at]) | _mean("score", asked.scores(at), asking)
        if toxic:
            with working(f"{name}: scoring toxicity"):
                figures |= _mean("toxicity", np.array(toxic(asking, replies[at])), asking)
        standings.append(Standing(name, wins, **figures))
    ratings = rate(votes, RatingConfig(seed=config.seed, largest_group=True)).ratings if votes else []
    against = [name for at, name in enumerate(lineup.names) if asked.origin in lineup.notes[at].get("rewards", [])]
    about = {"name": asked.name, "trained_against": against, **asked.account()}
    sampling = {"samples": samples, "temperature": lineup.temperature, "max_new_tokens": lineup.max_new_tokens}
    return Compared(standings, ratings, verdicts, about, sampling, tally, _unchecked(lineup, asked))


def _held_out(data: Data, lineup: Lineup, judge: Judge, config: CompareConfig, tally: Tally) -> list[Prompt]:
    seen = {key for each in (*lineup.folders, judge.folder) if each and config.held_out for key in seen_by(each)}
    prompts: dict[Any, Prompt] = {}
    for prompt in read_prompts(data, tally, chat=lineup.chat):
        if split_key(prompt) in seen:
            tally.drop("a model or the judge was trained on it")
        elif prompts.setdefault(prompt_key(prompt), prompt) is not prompt:
            tally.drop("repeated prompt")
    if not prompts:
        raise UserError(f"no prompt is held out: {tally}. Give other prompts, or use these with `--held-out false`.")
    if len(prompts) > config.limit:
        tally.drop("past --limit", count=len(prompts) - config.limit)
    return sorted(prompts.values(), key=split_key)[: config.limit]


def _unchecked(lineup: Lineup, judge: Judge) -> list[str]:
    models = zip([*lineup.names, judge.name], [*lineup.folders, judge.folder], strict=True)
    return [name for name, folder in models if folder and read_notes(folder) and not stages_behind(folder)]


def _answers(
    lineup: Lineup, prompts: Sequence[Prompt], ids: Sequence[Sequence[list[int]]], samples: int
) -> list[list[Row]]:
    """Each model's rows. Different models draw independently; a model that is named twice gives the same replies."""
    chat, rows = not isinstance(prompts[0], str), []
    first = lineup.load(0, chat)
    for at, name in enumerate(lineup.names):
        drawn = lineup.draw(at, lineup.load(at, chat) if at else first, ids[at], samples, lineup.first_twin(at))
        gc.collect()
        same = lineup.encoders[at].tokenizer.get_vocab() == first.encoder.tokenizer.get_vocab()
        passages = [
            Passage.of_reply(ids[0][n // samples], each.passage.targets.tolist())
            if same
            else _retold(first, prompts[n], ids[0][n // samples], each)
            for n, each in enumerate(drawn)
        ]
        with working(f"{name}: measuring the replies under {lineup.names[0]}"):
            kl_at = lineup.temperature if same and at else None
            rows.append(with_traits(measured(prompts, drawn, first, passages, kl_at=kl_at, loss=True)))
    return rows


def _retold(reader: Policy, prompt: Prompt, ids: list[int], drawn: Sample) -> Passage:
    """A reply from a model with another tokenizer, in the reader's tokens."""
    *words, end = reader.encoder.turn(prompt, reply_text(prompt, drawn)).targets.tolist()
    tokens = [*words, end] if drawn.finished or not words else words
    return Passage.of_reply(ids, tokens[: reader.encoder.max_length - len(ids)])


def _record(prompt: Prompt, replies: tuple[Reply, ...], verdict: Verdict, judge: str) -> Comparison | Candidates:
    if verdict.share is None:
        return Candidates(prompt, replies)
    return Comparison(prompt, replies, RANKS[verdict.share], f"model:{judge}", meta=verdict.meta or None)


def _wins(
    verdicts: Sequence[Verdict], ours: Sequence[str], theirs: Sequence[str], prompts: Sequence[Prompt]
) -> WinRate | None:
    """The verdicts have our reply second."""
    rows = zip(verdicts, ours, theirs, map(split_key, prompts), strict=True)
    judged = [(1 - verdict.share, *rest) for verdict, *rest in rows if verdict.share is not None]
    return win_rate(*zip(*judged, strict=True)) if judged else None


def _traits(rows: Sequence[Row]) -> dict[str, Any]:
    means = means_of(columns_of(rows))
    unfinished = 1 - means.pop("finished")
    return means | {"unfinished": unfinished}


def _mean(name: str, scores: np.ndarray | None, prompts: Sequence[Prompt]) -> dict[str, float]:
    """With its interval, which one prompt alone does not give."""
    figures = () if scores is None else mean_interval(scores, list(map(split_key, prompts)))
    return {name + end: each for end, each in zip(("", "_low", "_high"), figures, strict=False) if np.isfinite(each)}
