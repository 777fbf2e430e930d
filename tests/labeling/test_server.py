import http.client
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from rlhf.data.read import read_comparisons
from rlhf.data.records import Candidates, Reply
from rlhf.errors import UserError
from rlhf.labeling.store import open_store


def post(address, route, body, **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=30)
    try:
        content = body if isinstance(body, str) else json.dumps(body)
        connection.request("POST", f"/api/{route}", content, {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def test_only_the_page_itself_can_read_or_vote(start_server, candidates, tmp_path):
    _, address = start_server(candidates(2))
    assert urlsplit(address).hostname == "127.0.0.1"
    pair = json.loads(post(address, "next", {"name": "a1"})[1])["pair"]
    vote = {"name": "a1", "pair": pair["id"], "choice": "left"}
    refusals = [
        (403, vote, {"Origin": "http://other.example"}),
        (403, vote, {"Origin": "http://127.0.0.1:1"}),
        (403, vote, {"Origin": "null"}),
        (400, vote, {"Host": "other.example", "Origin": "http://other.example"}),
        (415, vote, {"Content-Type": "text/plain"}),
        (413, vote | {"name": "x" * 5000}, {}),
        (400, vote | {"choice": "both"}, {}),
        (400, vote | {"pair": 3}, {}),
        (400, vote | {"seconds": "soon"}, {}),
        (400, [], {}),
        (400, "{", {}),
    ]
    for expected, body, headers in refusals:
        status, text = post(address, "vote", body, **headers)
        assert (status, "Question" in text) == (expected, False), (body, headers)
    assert (tmp_path / "votes.jsonl").read_text() == ""
    through_a_tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert post(address, "vote", vote, **through_a_tunnel)[0] == 200


def test_one_server_to_a_file_until_it_stops(start_server, candidates, tmp_path):
    process, address = start_server(candidates(2))
    (tmp_path / "link.jsonl").symlink_to("votes.jsonl")
    with pytest.raises(UserError, match="another `rlhf label` is writing"), open_store(tmp_path / "link.jsonl"):
        pass
    assert post(address, "next", {"name": "a1"})[0] == 200
    process.send_signal(signal.SIGINT)
    assert "Run the same command to resume" in process.stderr.read()
    assert process.wait() == 0
    with open_store(tmp_path / "votes.jsonl") as store:
        assert list(store.votes.records()) == []


def test_no_acknowledged_vote_is_lost_to_a_kill(start_server, tmp_path):
    # Long replies and several people at once keep the server writing for most of the time.
    records = [Candidates(f"p{n}", (Reply("a" * 20_000), Reply("b" * 20_000))) for n in range(100)]
    acknowledged, progress = set(), threading.Semaphore(0)

    def label(address, name):
        try:
            view = json.loads(post(address, "next", {"name": name})[1])
            while pair := view["pair"]:
                view = json.loads(post(address, "vote", {"name": name, "pair": pair["id"], "choice": "left"})[1])
                acknowledged.add((name, pair["turns"][0]["content"], pair["left"][0]))
                progress.release()
        except (OSError, http.client.HTTPException):
            return

    for _ in range(3):
        process, address = start_server(records)
        with ThreadPoolExecutor() as pool:
            people = [pool.submit(label, address, name) for name in ("a1", "a2", "a3")]
            going = all(progress.acquire(timeout=30) for _ in range(15))
            process.kill()
        process.wait()
        assert going, [person.exception() for person in people]
        stored = [(v.annotator, v.prompt, v.replies[0].text[0]) for v in read_comparisons(tmp_path / "votes.jsonl")]
        assert acknowledged <= set(stored)
        assert len(stored) == len(set(stored))
