"""The leaderboards. People's votes and a model's comparisons never share one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rlhf.data.splits import prefix_keys
from rlhf.ratings.leaderboard import Leaderboard, RatingConfig, rate
from rlhf.ratings.votes import Vote
from rlhf.report.answers import Answers
from rlhf.report.names import Model
from rlhf.report.votes import VotesFile
from rlhf.report.words import listing

SCORES = {"judge": "By the judge", "reward": "By the training reward"}
OPPONENTS = {"before": "reference", "start": "start"}  # the log's sides, and their roles


class Board(NamedTuple):
    title: str
    unit: str  # what its counts are of
    leaderboard: Leaderboard
    source: str


def own_boards(answers: Answers, models: Mapping[str, Model]) -> Iterator[Board]:
    names = {role: model.words.removeprefix("the ").capitalize() for role, model in models.items()}
    for score, title in SCORES.items():
        if score in answers.rows[0]["after"]:
            votes = [
                Vote(names["policy"], names[role], share, prefix_keys(row["prompt"]))
                for row in answers.rows
                for side, role in OPPONENTS.items()
                if (share := answers.share(row, side, score)) is not None
            ]
            yield Board(title, "Comparisons", rate(votes), "Automatic, on the held-out prompts.")


def file_boards(file: VotesFile) -> Iterator[Board]:
    config, source = RatingConfig(largest_group=True), f"{file.name}: {file.tally}."
    if people := [each.vote for each in file.votes if not each.by_model]:
        yield Board(f"By people, in {file.name}", "Votes", rate(people, config), source)
    if labelled := [each for each in file.votes if each.by_model]:
        judges = listing((each.annotator or "").partition(":")[2] for each in labelled)
        leaderboard = rate((each.vote for each in labelled), config)
        yield Board(f"Model-labelled by {judges}, in {file.name}", "Comparisons", leaderboard, source)
