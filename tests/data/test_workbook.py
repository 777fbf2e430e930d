"""A spreadsheet is read as its author sees it."""

import datetime
import zipfile

import openpyxl
import pytest

from rlhf.data.read import read_demonstrations, read_prompt_rows, read_prompts
from rlhf.data.reward_columns import RewardColumns
from rlhf.data.tally import Tally

ERROR = "a spreadsheet error such as #N/A"


@pytest.fixture
def book(tmp_path):
    """Save a table whose cells are values, or (value, number format)."""

    def book(*table, merged=(), edit=None):
        sheet = openpyxl.Workbook().active
        for line, row in enumerate(table, 1):
            for column, cell in enumerate(row, 1):
                value, code = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(line, column, value).number_format = code
        for cells in merged:
            sheet.merge_cells(cells)
        if edit:
            edit(sheet)
        sheet.parent.save(path := tmp_path / "a.xlsx")
        return str(path)

    return book


def read(data, tally=None):
    return [(*(turn["content"] for turn in row.prompt), row.reply) for row in read_demonstrations(data, tally)]


def rewrite(path, old, new):
    """Change the sheet's XML, to store what openpyxl cannot write."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in members["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old.encode(), new.encode()))


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#SPILL!", "#BEZUG!", "Err:502"])
def test_error_values_are_dropped_and_counted(error, book, save):
    table = [
        ["id", "question", "context", "answer", "note"],
        ["1", "Why?", "", error, ""],
        ["2", error, "", "So.", ""],
        ["3", "Why?", error, "So.", ""],
        [error, "How?", "", f"It shows {error}", error],
    ]
    paths = [save("a.csv", "\n".join(map(",".join, table)))]
    if error in openpyxl.cell.cell.ERROR_CODES:
        paths.append(book(*table))
    for path in paths:
        assert read(path, tally := Tally()) == [("How?", f"It shows {error}")]
        assert tally.places == {ERROR: [f"{path}:{line}" for line in (2, 3, 4)]}


def test_an_error_typed_as_text_is_an_answer(book):
    path = book(["question", "answer"], ["1/0?", "#DIV/0!"], edit=lambda sheet: setattr(sheet["B2"], "data_type", "s"))
    assert read(path) == read([{"question": "1/0?", "answer": "#DIV/0!"}]) == [("1/0?", "#DIV/0!")]


def test_an_error_value_neither_wins_nor_loses_a_vote(book, verdicts):
    votes = [["#N/A", "y", "z", "A"], ["x", "#REF!", None, "A"], ["x", "y", "z", "#REF!"], ["x", "y", "#N/A", "B"]]
    path = book(["id", "prompt", "a", "b", "c", "winner"], *(["#REF!", "Why?", *vote] for vote in votes))
    assert verdicts(path) == ["y>x"]
    assert (verdicts.tally.dropped, verdicts.votes[0].id) == ({ERROR: 3}, None)
    scores = [["Why?", "x", "y", "#DIV/0!", 1], ["Why?", "x", "y", 2, 1]]
    assert verdicts(book(["prompt", "a", "b", "score_a", "score_b"], *scores)) == ["x>y"]
    assert verdicts.tally.dropped == {ERROR: 1}


def test_an_error_value_is_no_reference_answer_for_a_reward(book):
    path = book(["prompt", "solution"], ["1/0?", "#DIV/0!"], ["1/1?", 1])
    assert [row.columns for row in read_prompt_rows(path, wanted=RewardColumns(("solution",)))] == [{"solution": "1"}]


def test_a_formula_needs_a_saved_result(book):
    path = book(["question", "context", "answer"], ["Why?", "=Z1", "So."], ["How?", "=Z2", "Thus."], ["2?", "", "=1+1"])
    rewrite(path, '<c r="B3"><f>', '<c r="B3" t="str"><f>')  # its result is the empty string
    rewrite(path, "<f>1+1</f><v />", "<f>1+1</f><v>2</v>")
    assert read(path, tally := Tally()) == [("How?", "Thus."), ("2?", "2")]
    assert "1 dropped: a formula with no saved result" in str(tally)


def test_a_merged_cell_reaches_every_row_that_it_covers(book):
    path = book(
        ["Help desk"],
        ["System", "Context", "Question", "Answer"],
        ["Be kind.", "Rain.", "Why?", "So."],
        [None, None, "How?", "Thus."],
        [None, None, None, "Like so."],
        [None, None, "When?", "Now."],
        merged=["A1:D1", "A3:A5", "B3:B4", "C4:C5"],
    )
    assert read(path) == [
        ("Be kind.", "Why?\n\nRain.", "So."),
        ("Be kind.", "How?\n\nRain.", "Thus."),
        ("Be kind.", "How?", "Like so."),
        ("When?", "Now."),
    ]


def test_a_record_two_rows_tall_is_one_record_and_covered_cells_stay_unseen(book):
    path = book(["Question", "Answer"], ["Why?", "So."], ["Old?", "Old."], ["How?", "Thus."])
    rewrite(
        path, "</sheetData>", '</sheetData><mergeCells><mergeCell ref="A2:A3"/><mergeCell ref="B2:B3"/></mergeCells>'
    )
    assert read(path) == [("Why?", "So."), ("How?", "Thus.")]


def test_a_cell_merged_across_columns_is_not_its_own_answer(book):
    table = [["Question", "Context", "Answer"], ["Billing"], ["Why?", None, "So."], ["How?", "Rain."]]
    path = book(*table, merged=["A2:C2", "A3:B3", "B4:C4"])
    assert read(path, tally := Tally()) == [("Why?", "So.")]
    assert tally.dropped == {"a heading across the table": 1, "empty reply": 1}
    assert [prompt[0]["content"] for prompt in read_prompts(path)] == ["Why?", "How?\n\nRain."]


def test_votes_under_a_header_of_two_tiers_share_merged_cells(book, verdicts):
    path = book(
        ["Question", "Answer", None, "Score"],
        [None, "A", "B", "A", "B"],
        ["Why?", "x", "y", 1, 2],
        [None, "x", "z", 3],
        ["How?", "same", None, 2, 1],
        merged=["A1:A2", "B1:C1", "D1:E1", "A3:A4", "D4:E4", "B5:C5"],
    )
    assert verdicts(path) == ["y>x", "x=z"]
    assert verdicts.tally.dropped == {"identical replies": 1}


def test_hidden_rows_are_read_with_a_warning(book):
    path = book(
        ["Q", "A"], ["Why?", "So."], ["How?", "Thus."], edit=lambda s: setattr(s.row_dimensions[3], "hidden", 1)
    )
    assert len(read(path, tally := Tally())) == 2
    assert tally.warnings == [f"{path}: hidden or filtered rows were read too (1, from row 3)"]


MOMENT = datetime.datetime(2026, 3, 1, 14, 5, 9)
DISPLAYED = [
    (1299.5, '"$"#,##0.00', "$1,299.50"),
    (-1299.5, '"$"#,##0.00', "-$1,299.50"),
    (-1299.5, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', "$(1,299.50)"),
    (1299.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$1,299.50"),
    (1299.5, r"#,##0.00\ [$€-407]", "1,299.50 €"),
    (1234567, "#,##0", "1,234,567"),
    (1234567, '0.0,,"M"', "1.2M"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (0.5, "#.##", ".5"),
    (0.1234, "0.0%", "12.3%"),
    (15, '0"%"', "15%"),
    (0, '0;(0);"nil"', "nil"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (12345.678, "0.00E+00", "1.23E+04"),
    (9.999, "0.00E+00", "1.00E+01"),
    (1.75, "# ?/?", "1 3/4"),
    (0.3, "# ?/8", "2/8"),
    (3, 'General" days"', "3 days"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00004, "General", "0.00004"),
    ("12", '@" kg"', "12 kg"),
    (MOMENT, "dd/mm/yyyy", "01/03/2026"),
    (MOMENT, "[$-409]dddd, mmmm d, yyyy;@", "Sunday, March 1, 2026"),
    (MOMENT, "d-mmm-yy h:mm AM/PM", "1-Mar-26 2:05 PM"),
    (MOMENT.time(), "hh:mm", "14:05"),
    (datetime.time(0, 1, 2, 340_000), "mm:ss.0", "01:02.3"),
    (datetime.timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
    # What these show depends on the viewer's region, or on another language's names.
    (MOMENT, "mm-dd-yy", "2026-03-01"),
    (MOMENT.date(), "[$-407]d. mmmm yyyy", "2026-03-01"),
]


@pytest.mark.parametrize(("value", "code", "displayed"), DISPLAYED)
def test_a_cell_reads_as_displayed(value, code, displayed, book):
    assert read(book(["question", "answer"], ["What?", (value, code)])) == [("What?", displayed)]


@pytest.mark.parametrize("code", ['"$"#,##0.00', "0%", "0", '0 "points"', "#,##0;(#,##0)"])
def test_scores_and_votes_are_the_stored_numbers(code, book, verdicts):
    scores = [["Why?", "x", "y", (a, code), (b, code)] for a, b in ((1200.001, 1200.002), (-1, -2))]
    assert verdicts(book(["prompt", "a", "b", "score_a", "score_b"], *scores)) == ["y>x", "x>y"]
    path = book(["prompt", "a", "b", "winner"], ["Why?", "x", "y", (-1, code)])
    assert verdicts(path, winner_values=[1, -1]) == ["y>x"]


def test_an_id_with_a_thousands_separator_still_joins(book, save, verdicts):
    texts = save("texts.jsonl", [{"id": 1200, "prompt": "Why?", "a": "x", "b": "y"}])
    assert verdicts(book(["id", "winner"], [(1200, "#,##0"), "B"]), join=texts) == ["y>x"]
