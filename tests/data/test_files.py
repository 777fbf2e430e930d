"""Files as people save them give the clean result, or a message that names the cause."""

import datetime
import gzip
import json

import openpyxl
import pytest

from rlhf.data.io import jsonfile, textfile
from rlhf.data.read import read_demonstrations, read_prompts
from rlhf.data.rows import rows
from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.errors import UserError

CLEAN = [("Café, open?", "NA"), ("Code?", "007"), ("Steps?", 'Say "hi".\nWait.')]
CSV = 'question,answer\n"Café, open?",NA\nCode?,007\nSteps?,"Say ""hi"".\nWait."\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in CLEAN]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read(data, tally=None):
    return [(item.prompt[-1]["content"], item.reply) for item in read_demonstrations(data, tally)]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for row in table:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "sep=;\n" + CSV.replace(",", ";").replace("é;", "é,")),
        ("a.csv", "Help desk, 2026\n,\n" + CSV.replace("question,answer\n", " Question ,ANSWER\n\n")),
        ("a.csv", CSV.replace(",", ", ").replace(",  ", ", ")),
        ("a.csv", CSV.replace("Code?", "question,answer\nCode?")),
        ("a.tsv", CSV.replace(",", "\t").replace("é\t", "é,")),
        ("a.txt", CSV.replace(",", "\t").replace("é\t", "é,")),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl", f"\ufeff\n{JSONL}\n"),
        ("a.json", JSONL),
        ("a.json", RECORDS),
        ("a.json", {"version": 1, "data": RECORDS}),
        ("a.jsonl", json.dumps(RECORDS)),
    ],
)
def test_variants_give_the_clean_result(name, content, save):
    assert read(save(name, content)) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), r"a\.csv:2: this is not utf-8 .*--encoding"),
        ("a.csv", CSV.encode("utf-16-le"), "--encoding"),
        ("a.csv", CSV + 'Open,"quote\nNext,row\n', r"a\.csv:6: a quoted cell"),
        ("a.csv", CSV + "Hi,one, two\n", r"a\.csv:6: the row has 3 cells"),
        ("a.csv", CSV + "Hi\n", r"a\.csv:6: .*missing"),
        ("a.csv", "question,answer,Answer\nq,a,b\n", "two columns are named"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "question,answer\nHi,\n", r"1 dropped: empty reply \(.*a\.csv:2"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.jsonl", JSONL + "{oops\n", r"a\.jsonl:4: not valid JSON.*--skip-malformed"),
        ("a.jsonl", JSONL + '{"question": "\\ud83d", "answer": "x"}', r"a\.jsonl:4: .*half of a character"),
        ("a.jsonl", JSONL + "[" * 100_000, "nested too deeply"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-2], r"a\.json:13: not valid JSON"),
        ("a.xlsx", CSV, "not a readable workbook"),
        ("a.parquet", CSV, "not a readable Parquet"),
        ("a.xls", CSV, r"\.xlsx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_name_their_cause(name, content, message, save):
    with pytest.raises(UserError, match=message):
        read(save(name, content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings(encoding, save):
    assert read({"path": save("a.csv", CSV.encode(encoding)), "encoding": encoding}) == CLEAN


def test_malformed_rows_can_be_skipped_and_are_counted(save):
    path, tally = save("a.jsonl", f'{{oops\n{JSONL}{{"question": "q"}}\n'), Tally()
    assert read({"path": path, "skip_malformed": True}, tally) == CLEAN
    assert (tally.read, tally.places) == (5, {"malformed": [f"{path}:1", f"{path}:5"]})


def test_one_column_under_a_title_keeps_its_commas(save):
    prompts = read_prompts(DataSource(save("p.csv", "Our prompts\n\nPrompt\nWell, why?\nHow; when?\n"), chat=False))
    assert list(prompts) == ["Well, why?", "How; when?"]


def test_a_cell_may_hold_messages(save):
    assert read(save("a.csv", "prompt,completion\n\"[{'role': 'user', 'content': 'Why?'}]\",So.\n")) == [
        ("Why?", "So.")
    ]


def test_json_is_the_same_wherever_the_window_ends(save, monkeypatch):
    monkeypatch.setattr(jsonfile, "PIECE", 1)
    monkeypatch.setattr(jsonfile, "pieces", lambda path, encoding: textfile.pieces(path, encoding, 3))
    path = save("a.json", RECORDS)
    assert [(row.fields, row.place) for row in rows(path)] == [
        (record, f"{path}:{2 + 4 * n} (item {n + 1})") for n, record in enumerate(RECORDS)
    ]


def test_a_row_over_the_limit_is_refused(save, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(UserError, match=r"a\.jsonl:4: a row is over the limit"):
        read(save("a.jsonl", JSONL + json.dumps({"text": "x" * 200})))


def test_workbook_cells_read_as_displayed(tmp_path):
    path = tmp_path / "a.xlsx"
    typed = [("Pin?", 7), ("Off?", 0.15), ("Price?", 2.5), ("When?", datetime.datetime(2026, 3, 1)), ("Count?", 3.0)]
    book = workbook(path, notes=[["Read me"]], data=[["Title"], [], [None, "Question", "Answer"]])
    for row in CLEAN + typed:
        book["data"].append([None, *row])
    for cell, style in (("C7", "000"), ("C8", "0%"), ("C9", "0.00"), ("C10", "yyyy-mm-dd")):
        book["data"][cell].number_format = style
    book.save(path)
    assert read(path)[:3] == CLEAN
    assert [answer for _, answer in read(path)[3:]] == ["007", "15%", "2.50", "2026-03-01", "3"]


def test_two_tables_in_a_workbook_need_a_choice(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, May=[("question", "answer"), ("q", "a")], June=[("question", "answer"), *CLEAN])
    with pytest.raises(UserError, match=r"'May', 'June'.*--sheet"):
        read(path)
    assert read({"path": path, "sheet": "june"}) == CLEAN


def test_parquet_datasets_and_the_hub(tmp_path, monkeypatch):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert read(dataset) == read(tmp_path / "a.parquet") == read(tmp_path / "saved") == CLEAN

    def load_dataset(path, name, data_dir, split):
        assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
        if (path, name, data_dir, split) != ("acme/qa", None, "base", "test"):
            raise FileNotFoundError(path)
        return dataset

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read({"path": "acme/qa", "data_dir": "base", "split": "test"}) == CLEAN
    with pytest.raises(UserError, match="no such file, and the Hub"):
        read("acme/other")


def test_a_missing_file_is_not_a_hub_name(save):
    with pytest.raises(UserError, match=r"^acme/qa\.csv: no such file\.$"):
        read([save("a.csv", CSV), "acme/qa.csv"])
