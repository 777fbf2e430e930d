"""Convert preference data in any known format to our comparisons or to TRL's pairs."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

from rlhf.data.read import read_comparisons
from rlhf.data.records import Comparison
from rlhf.data.rows import Data
from rlhf.data.source import has_file_type
from rlhf.data.tally import Tally
from rlhf.data.write import check_not_an_input, to_json, to_pairs, write_jsonl
from rlhf.errors import UserError


def import_comparisons(
    data: Data,
    output: str | os.PathLike[str],
    *,
    to: Literal["comparisons", "pairs"] = "comparisons",
    overwrite: bool = False,
    observe: Callable[[Comparison], None] | None = None,
) -> Tally:
    """Write the votes in `data` to a JSON Lines file, and return the counts of kept and dropped votes.

    Args:
        data: Anything that `read_comparisons` reads. To pass settings, use a DataSource or a dict of its keys.
        output: The file to write. It appears only if the whole import succeeds.
        to: Our record, or TRL's chosen and rejected, which cannot hold ties.
        overwrite: Whether to replace an existing output. An input is never replaced.
        observe: Called with each comparison that is kept, such as `LabelSummary().add`.
    """
    if to not in ("comparisons", "pairs"):
        raise UserError(f"`to` is comparisons or pairs, not {to!r}.")
    output = os.path.expanduser(output)
    _check_output(data, output)
    tally = Tally()

    def stored() -> Iterator[dict[str, Any]]:
        for comparison in read_comparisons(data, tally, keep_ties=to != "pairs"):
            if observe:
                observe(comparison)
            yield from to_pairs(comparison) if to == "pairs" else [to_json(comparison)]

    write_jsonl(output, stored(), overwrite=overwrite)
    return tally


def _check_output(data: Data, output: str) -> None:
    check_not_an_input(output, data)
    if has_file_type(output) and not output.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        raise UserError(f"{output}: the output is JSON Lines. End its name with .jsonl or .jsonl.gz.")
