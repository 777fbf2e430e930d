import json

import pytest


@pytest.fixture
def save(tmp_path):
    """Write text, bytes or a list of rows to a file, and return its path."""

    def save(name, content):
        if not isinstance(content, str | bytes):
            lines = name.endswith(".jsonl")
            content = "".join(json.dumps(row) + "\n" for row in content) if lines else json.dumps(content, indent=1)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.fixture
def verdicts():
    """Each vote as "good>bad" or "bad=good", with the tally of the reading."""
    from rlhf.data.read import read_comparisons
    from rlhf.data.tally import Tally

    def verdict(vote):
        ranked = list(zip(vote.replies, vote.ranks, strict=True))
        levels = (sorted(reply.text for reply, rank in ranked if rank == level) for level in sorted(set(vote.ranks)))
        return ">".join("=".join(level) for level in levels)

    def verdicts(data, **settings):
        verdicts.tally = Tally()
        verdicts.votes = list(read_comparisons({"path": data, **settings} if settings else data, verdicts.tally))
        assert verdicts.tally.kept == len(verdicts.votes)
        return [verdict(vote) for vote in verdicts.votes]

    return verdicts
