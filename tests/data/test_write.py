import gzip

import pytest

from rlhf.data.records import Comparison, Reply
from rlhf.data.write import to_json, to_pairs, write_jsonl
from rlhf.errors import UserError

VOTE = Comparison("p", (Reply("x", "sft"), Reply("y"), Reply("z")), (2, 1, 2))


def test_optional_keys_are_left_out():
    replies = [{"text": "x", "model": "sft"}, {"text": "y"}, {"text": "z"}]
    assert to_json(VOTE) == {"prompt": "p", "replies": replies, "ranks": [2, 1, 2]}


def test_pairs_leave_out_ties():
    assert list(to_pairs(VOTE)) == [{"prompt": "p", "chosen": "y", "rejected": loser} for loser in "xz"]


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    def rows():
        yield {"a": 1}
        raise UserError("bad row")

    path = tmp_path / "out.jsonl"
    path.write_text("old")
    with pytest.raises(UserError, match="--overwrite"):
        write_jsonl(path, [{"a": 1}])
    with pytest.raises(UserError, match="bad row"):
        write_jsonl(path, rows(), overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_gzip_and_new_folders(tmp_path):
    path = tmp_path / "new" / "out.jsonl.gz"
    assert write_jsonl(path, [{"a": "é"}]) == 1
    assert gzip.decompress(path.read_bytes()).decode() == '{"a": "é"}\n'
