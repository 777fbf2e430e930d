"""The readers behind every recipe's `data`. Each counts what it reads and drops in a `Tally`.

With `chat=False`, here or in the data's settings, a string prompt is raw text to continue rather than a user turn.
`check` is called on each conversation, and raises `Malformed` or `Unusable` if the model cannot take it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from rlhf.data.demonstrations import DemonstrationReader
from rlhf.data.formats import open_format, recognise
from rlhf.data.formats.base import Absent, Outcome, without_absent_replies
from rlhf.data.formats.record import Record, candidates
from rlhf.data.messages import answered, check_prompt, prompt_key, row_tools, with_tools
from rlhf.data.records import Candidates, Comparison, Demonstration, Message, Prompt, PromptRow, replies_of
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.data.row import ErrorValue, Malformed, Row, Sample, Unusable, shown
from rlhf.data.rows import IN_MEMORY, Data, as_source, files, reject
from rlhf.data.rows import rows as all_rows
from rlhf.data.source import NO_FEEDBACK, DataSource, has_file_type, listed
from rlhf.data.tally import Tally
from rlhf.errors import UserError

__all__ = [
    "Data",
    "has_preferences",
    "prompt_columns",
    "read_candidates",
    "read_comparisons",
    "read_demonstrations",
    "read_prompt_rows",
    "read_prompts",
    "read_replies",
]

SAMPLE_ROWS = 200
MAX_REPLIES = 256  # a ranking stands for every pair of its replies, so its cost is quadratic
RECORDS = (Demonstration, Candidates, Comparison)

type FileReader[T] = Callable[[Sample, Iterator[Row], DataSource, Tally], Iterator[T]]
type Check = Callable[[list[Message]], None] | None


def read_demonstrations(
    data: Data, tally: Tally | None = None, *, chat: bool = True, check: Check = None
) -> Iterator[Demonstration]:
    """Read SFT data: questions and answers, conversations or plain text."""

    def read(sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally) -> Iterator[Demonstration]:
        reader = DemonstrationReader(sample, source)
        return parse_rows(rows, _with_tools_and_check(reader.demonstrations, check), source, tally)

    return _read(data, tally, read, _is_list_of(data, Demonstration), chat, check)


def read_comparisons(
    data: Data,
    tally: Tally | None = None,
    *,
    chat: bool = True,
    keep_all: bool = False,
    keep_ties: bool = True,
    check: Check = None,
) -> Iterator[Comparison]:
    """Read preference data in any known format. The tally counts votes, and a row may hold several.

    Votes on identical replies teach a reward model nothing, so they are dropped. Ratings need them, and pass
    `keep_all`.
    """

    def read(sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally) -> Iterator[Comparison]:
        file_format = open_format(sample, source)

        def votes(row: Row) -> list[Outcome]:
            return [_validate_vote(vote, tally, keep_all, keep_ties) for vote in file_format.votes(row)]

        yield from parse_rows(file_format.gather(rows), _with_tools_and_check(votes, check), source, tally)
        file_format.finish()
        tally.warnings += file_format.warnings

    return _read(data, tally, read, _is_list_of(data, Comparison), chat, check)


def read_prompts(data: Data, tally: Tally | None = None, *, chat: bool = True) -> Iterator[Prompt]:
    """Read the prompts of a prompt-only, SFT or preference data set. A prompt with several votes is yielded once.

    A list of strings that do not name files is a list of plain questions.
    """
    return (row.prompt for row in read_prompt_rows(data, tally, chat=chat))


def read_prompt_rows(
    data: Data,
    tally: Tally | None = None,
    *,
    chat: bool = True,
    wanted: RewardColumns = NO_COLUMNS,
    check: Check = None,
) -> Iterator[PromptRow]:
    """Like `read_prompts`, but each prompt comes with the columns in `wanted`, for reward functions."""
    if _is_prompt_list(data):
        data = [{"prompt": prompt} for prompt in listed(data)]
    elif _is_list_of(data, RECORDS):
        wanted.check(Row({}, IN_MEMORY))
        data = list({prompt_key(r.prompt): PromptRow(r.prompt) for r in listed(data) if r.prompt}.values())
    return _read(data, tally, partial(_prompts, wanted, check), _is_list_of(data, PromptRow), chat, check)


def prompt_columns(data: Data) -> Row:
    """A sample row, to show which columns come with these prompts."""
    top = [] if _is_prompt_list(data) or _is_list_of(data, RECORDS) else list(islice(all_rows(data), SAMPLE_ROWS))
    return Sample.of(top) if top else Row({}, IN_MEMORY)


def _is_prompt_list(data: Data) -> bool:
    return _is_list_of(data, (str, list)) and not any(isinstance(p, str) and has_file_type(p) for p in listed(data))


def read_candidates(data: Data, tally: Tally | None = None) -> Iterator[Candidates]:
    """Read prompts with their sampled replies, in our own format. Any ranks are ignored."""

    def read(sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally) -> Iterator[Candidates]:
        if not Record.recognises(sample):
            raise UserError(
                f"{sample.place}: expected `prompt` and a list of `replies`, as `rlhf sample` writes them; "
                f"found {shown(sample.fields)}."
            )
        return parse_rows(rows, _with_tools_and_check(partial(_candidates, source), None), source, tally)

    return _read(data, tally, read, _is_list_of(data, Candidates))


def has_preferences(source: DataSource) -> bool:
    """Whether this is preference data, rather than SFT data or unlabelled replies."""
    return _holds_votes(_sample(source), source)


def read_replies(source: DataSource, tally: Tally, *, chat: bool = True) -> Iterator[Candidates | Comparison]:
    """Prompts with their replies, from votes, sampled replies or Q&A."""
    if _holds_votes(sample := _sample(source), source):
        return read_comparisons(source, tally, chat=chat, keep_all=True)
    if Record.recognises(sample):
        return read_candidates(source, tally)
    source = replace(source, feedback=source.feedback or NO_FEEDBACK)  # replies marked as bad are scored too
    return (Candidates(row.prompt, (row.whole_reply,)) for row in read_demonstrations(source, tally, chat=chat))


def _holds_votes(sample: Sample, source: DataSource) -> bool:
    if Record.recognises(sample):
        return sample.has("ranks")
    about_votes = (source.replies, source.winner, source.scores, source.ranks, source.group, source.rejected)
    return recognise(sample, source) is not None or any(about_votes)


def _sample(source: DataSource) -> Sample:
    if not (top := list(islice(all_rows(source), SAMPLE_ROWS))):
        raise UserError(f"{', '.join(listed(source.path))}: there are no rows.")
    return Sample.of(top)


def _is_list_of(data: Data, kind: type | tuple[type, ...]) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(item, kind) for item in data)


def _read[T](
    data: Data, tally: Tally | None, read: FileReader[T], are_records: bool, chat: bool = True, check: Check = None
) -> Iterator[T]:
    tally = Tally() if tally is None else tally
    kept = False
    for record in _from_records(data, tally, check) if are_records else _from_files(data, tally, read, chat):
        kept = True
        yield record
    if not kept:
        where = IN_MEMORY if are_records else ", ".join(map(str, listed(as_source(data).path))) or IN_MEMORY
        raise UserError(f"{where}: nothing usable: {tally}." if tally.read else f"{where}: there are no rows.")


def _from_records(records: Any, tally: Tally, check: Check) -> Iterator[Any]:
    for record in records:
        tally.read += 1
        try:
            yield _check_record(record, check)
        except (Malformed, Unusable) as reason:
            tally.drop(str(reason))


def _with_tools_and_check(parse: Callable[[Row], Iterable[Any]], check: Check) -> Callable[[Row], Iterator[Any]]:
    """Wrap `parse` so that each record gets its row's tools and is checked."""

    def complete(row: Row) -> Iterator[Any]:
        tools = row_tools(row)
        for record in parse(row):
            if tools and not isinstance(record, Unusable):
                record = replace(record, prompt=with_tools(record.prompt, tools))
            yield record if isinstance(record, Unusable) else _check_record(record, check)

    return complete


def _check_record(record: Any, check: Check) -> Any:
    if check and not isinstance(record.prompt, str):
        for conversation in [answered(record.prompt, reply) for reply in replies_of(record)] or [record.prompt]:
            check(conversation)
    return record


def _from_files[T](data: Data, tally: Tally, read: FileReader[T], chat: bool) -> Iterator[T]:
    source = as_source(data) if chat else replace(as_source(data), chat=False)
    for rows in files(data, tally):
        if top := list(islice(rows, SAMPLE_ROWS)):
            yield from read(Sample.of(top), chain(top, rows), source, tally)


def parse_rows[T](
    rows: Iterable[Row], parse: Callable[[Row], Iterable[T | Unusable]], source: DataSource, tally: Tally
) -> Iterator[T]:
    """Yield the records that `parse` finds in each row, counting kept, dropped and malformed ones in the tally."""
    for row in rows:
        try:
            results = list(parse(row))
        except Unusable as reason:
            results = [reason]
        except Malformed as problem:
            reject(problem, row.place, source, tally)
            continue
        for result in results:
            tally.read += 1
            if isinstance(result, Unusable):
                tally.drop(str(result), row.place)
            else:
                yield result


def _validate_vote(vote: Outcome, tally: Tally, keep_all: bool, keep_ties: bool) -> Outcome:
    if isinstance(vote, Unusable):
        return vote
    if len(vote.replies) > MAX_REPLIES:
        raise Malformed(f"{len(vote.replies):,} replies are compared at once, and the limit is {MAX_REPLIES}")
    if len(vote.replies) < 2:
        return Unusable("fewer than two replies")
    try:
        check_prompt(vote.prompt)
    except Unusable as reason:
        return reason
    if isinstance(present := without_absent_replies(vote, named_blanks=keep_all), Unusable):
        return present
    if not keep_all and len({reply.key if reply.shown.strip() else "" for reply in present.replies}) == 1:
        return Unusable("identical replies")
    if not keep_all and not keep_ties and len(set(present.ranks)) == 1:
        return Unusable("tie")
    tally.shortened += len(present.replies) < len(vote.replies)
    return present


def _candidates(source: DataSource, row: Row) -> Iterator[Candidates]:
    record = candidates(row, source)
    record = replace(record, replies=tuple(reply for reply in record.replies if not isinstance(reply, Absent)))
    check_prompt(record.prompt)
    if not record.replies:
        raise Unusable("no replies")
    yield record


def _prompts(
    wanted: RewardColumns, check: Check, sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally
) -> Iterator[PromptRow]:
    def checked(row: Row) -> Row:
        """A reward function must not take #N/A for the reference answer."""
        for value in map(row.get, wanted.needed + wanted.optional):
            if isinstance(value, ErrorValue):
                raise Unusable(value.reason)
        return row

    file_format = recognise(sample, source)
    if file_format is None:
        reader = DemonstrationReader(sample, source)
        columns = wanted.reader(sample, reader.columns.columns)
        parse = _with_tools_and_check(
            lambda row: (PromptRow(p, columns(checked(row))) for p in reader.prompts(row)), check
        )
        return parse_rows(rows, parse, source, tally)
    gathered, prompts = file_format.prompt_reader(sample, rows, source)
    columns, seen = wanted.reader(sample, ["prompt"]), set()

    def unseen(row: Row) -> Iterator[PromptRow | Unusable]:
        for prompt in prompts(checked(row)):
            if isinstance(prompt, Unusable):
                yield prompt
                continue
            check_prompt(prompt := with_tools(prompt, row_tools(row)))
            yield Unusable("repeated prompt") if prompt_key(prompt) in seen else PromptRow(prompt, columns(row))
            seen.add(prompt_key(prompt))

    return parse_rows(gathered, _with_tools_and_check(unseen, check), source, tally)
