"""The readers behind every recipe's `data`. Each counts what it reads and drops in a `Tally`.

With `chat=False`, as with that key in the data's own settings, plain questions are raw text to continue.
`check` sees each conversation, and raises `Malformed` or `Unusable` for one that a model cannot read.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from rlhf.data.demonstrations import Questions
from rlhf.data.formats import open_format, recognise
from rlhf.data.formats.base import Absent, Outcome, voted_on
from rlhf.data.formats.record import Record, candidates
from rlhf.data.messages import answered, check_prompt, prompt_key, row_tools, with_tools
from rlhf.data.records import Candidates, Comparison, Demonstration, Message, Prompt, PromptRow
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.data.row import ErrorValue, Malformed, Row, Sample, Unusable, shown
from rlhf.data.rows import IN_MEMORY, Data, as_source, files, reject
from rlhf.data.rows import rows as all_rows
from rlhf.data.source import NO_FEEDBACK, DataSource, has_file_type, listed
from rlhf.data.tally import Tally
from rlhf.errors import UserError

__all__ = [
    "Data",
    "holds_votes",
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
    """Questions and answers, conversations or plain text."""

    def read(sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally) -> Iterator[Demonstration]:
        return counted(rows, _completed(Questions(sample, source).demonstrations, check), source, tally)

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
    """Votes in any known format. The tally counts votes, of which a row may hold several.

    Votes on identical replies teach a reward model nothing and are dropped. They do count in ratings: `keep_all`
    keeps them.
    """

    def read(sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally) -> Iterator[Comparison]:
        layout = open_format(sample, source)

        def votes(row: Row) -> list[Outcome]:
            return [_checked(vote, tally, keep_all, keep_ties) for vote in layout.votes(row)]

        yield from counted(layout.gather(rows), _completed(votes, check), source, tally)
        layout.finish()
        tally.warnings += layout.warnings

    return _read(data, tally, read, _is_list_of(data, Comparison), chat, check)


def read_prompts(data: Data, tally: Tally | None = None, *, chat: bool = True) -> Iterator[Prompt]:
    """Prompts alone, or those of Q&A or of votes. A prompt with several votes comes once.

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
    """The same prompts, each with the columns that are wanted."""
    if _is_bare(data):
        data = [{"prompt": prompt} for prompt in listed(data)]
    elif _is_list_of(data, RECORDS):
        wanted.check(Row({}, IN_MEMORY))
        data = list({prompt_key(r.prompt): PromptRow(r.prompt) for r in listed(data) if r.prompt}.values())
    return _read(data, tally, partial(_prompts, wanted, check), _is_list_of(data, PromptRow), chat, check)


def prompt_columns(data: Data) -> Row:
    """A row with the columns that these prompts come with."""
    top = [] if _is_bare(data) or _is_list_of(data, RECORDS) else list(islice(all_rows(data), SAMPLE_ROWS))
    return Sample.of(top) if top else Row({}, IN_MEMORY)


def _is_bare(data: Data) -> bool:
    return _is_list_of(data, (str, list)) and not any(isinstance(p, str) and has_file_type(p) for p in listed(data))


def read_candidates(data: Data, tally: Tally | None = None) -> Iterator[Candidates]:
    """Our record, with or without ranks."""

    def read(sample: Sample, rows: Iterator[Row], source: DataSource, tally: Tally) -> Iterator[Candidates]:
        if not Record.recognises(sample):
            raise UserError(
                f"{sample.place}: expected `prompt` and a list of `replies`, as `rlhf sample` writes them; "
                f"found {shown(sample.fields)}."
            )
        return counted(rows, _completed(partial(_candidates, source), None), source, tally)

    return _read(data, tally, read, _is_list_of(data, Candidates))


def holds_votes(source: DataSource) -> bool:
    """Whether this is preference data, and not Q&A or replies that nobody has judged."""
    return _holds_votes(_sample(source), source)


def read_replies(source: DataSource, tally: Tally, *, chat: bool = True) -> Iterator[Candidates | Comparison]:
    """Prompts with their replies, from votes, sampled replies or Q&A."""
    if _holds_votes(sample := _sample(source), source):
        return read_comparisons(source, tally, chat=chat, keep_all=True)
    if Record.recognises(sample):
        return read_candidates(source, tally)
    source = replace(source, feedback=source.feedback or NO_FEEDBACK)  # a bad reply has a score too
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
    data: Data, tally: Tally | None, read: FileReader[T], ready: bool, chat: bool = True, check: Check = None
) -> Iterator[T]:
    tally = Tally() if tally is None else tally
    kept = False
    for record in _passed(data, tally, check) if ready else _from_files(data, tally, read, chat):
        kept = True
        yield record
    if not kept:
        where = IN_MEMORY if ready else ", ".join(map(str, listed(as_source(data).path))) or IN_MEMORY
        raise UserError(f"{where}: nothing usable: {tally}." if tally.read else f"{where}: there are no rows.")


def _passed(records: Any, tally: Tally, check: Check) -> Iterator[Any]:
    for record in records:
        tally.read += 1
        try:
            yield _readable(record, check)
        except (Malformed, Unusable) as reason:
            tally.drop(str(reason))


def _completed(parse: Callable[[Row], Iterable[Any]], check: Check) -> Callable[[Row], Iterator[Any]]:
    """`parse`, with the row's tools in each record, and each record checked."""

    def complete(row: Row) -> Iterator[Any]:
        tools = row_tools(row)
        for record in parse(row):
            if tools and not isinstance(record, Unusable):
                record = replace(record, prompt=with_tools(record.prompt, tools))
            yield record if isinstance(record, Unusable) else _readable(record, check)

    return complete


def _readable(record: Any, check: Check) -> Any:
    if check and not isinstance(record.prompt, str):
        replies = [record.whole_reply] if isinstance(record, Demonstration) else getattr(record, "replies", ())
        for conversation in [answered(record.prompt, reply) for reply in replies] or [record.prompt]:
            check(conversation)
    return record


def _from_files[T](data: Data, tally: Tally, read: FileReader[T], chat: bool) -> Iterator[T]:
    source = as_source(data) if chat else replace(as_source(data), chat=False)
    for rows in files(data, tally):
        if top := list(islice(rows, SAMPLE_ROWS)):
            yield from read(Sample.of(top), chain(top, rows), source, tally)


def counted[T](
    rows: Iterable[Row], parse: Callable[[Row], Iterable[T | Unusable]], source: DataSource, tally: Tally
) -> Iterator[T]:
    """What `parse` makes of each row, with every result, drop and malformed row entered in the tally."""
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


def _checked(vote: Outcome, tally: Tally, keep_all: bool, keep_ties: bool) -> Outcome:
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
    if isinstance(present := voted_on(vote, named_blanks=keep_all), Unusable):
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

    layout = recognise(sample, source)
    if layout is None:
        questions = Questions(sample, source)
        columns = wanted.reader(sample, questions.columns.columns)
        parse = _completed(lambda row: (PromptRow(p, columns(checked(row))) for p in questions.prompts(row)), check)
        return counted(rows, parse, source, tally)
    gathered, prompts = layout.prompt_reader(sample, rows, source)
    columns, seen = wanted.reader(sample, ["prompt"]), set()

    def unseen(row: Row) -> Iterator[PromptRow | Unusable]:
        for prompt in prompts(checked(row)):
            if isinstance(prompt, Unusable):
                yield prompt
                continue
            check_prompt(prompt := with_tools(prompt, row_tools(row)))
            yield Unusable("repeated prompt") if prompt_key(prompt) in seen else PromptRow(prompt, columns(row))
            seen.add(prompt_key(prompt))

    return counted(gathered, _completed(unseen, check), source, tally)
