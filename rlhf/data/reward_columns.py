"""The columns of a prompt's row that are passed on to reward functions."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from rlhf.data.row import Row, shown
from rlhf.errors import UserError


@dataclass(frozen=True)
class RewardColumns:
    needed: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    others: bool = False  # also keep every other column except the prompt

    def __bool__(self) -> bool:
        return bool(self.needed or self.optional or self.others)

    def __or__(self, other: "RewardColumns") -> "RewardColumns":
        return RewardColumns(self.needed + other.needed, self.optional + other.optional, self.others or other.others)

    def check(self, sample: Row) -> None:
        for name in self.needed:
            if not sample.has(name):
                has = f"the columns are {shown(sample.fields)}" if sample.fields else "these prompts come with none"
                raise UserError(
                    f"{sample.place}: a reward function's parameter `{name}` asks for a column of that name, and "
                    f"{has}. Give prompts from a file that has it, or give the parameter a default."
                )

    def reader(self, sample: Row, prompt_columns: Collection[str]) -> Callable[[Row], dict[str, Any]]:
        """A function that extracts these columns from a row of the file, as JSON values. A missing one is None."""
        self.check(sample)
        names = [name for name in map(sample.column, self.needed + self.optional) if name is not None]
        names += [name for name in sample.fields if self.others and name not in prompt_columns]
        if not names:
            return lambda row: {}
        return lambda row: json.loads(json.dumps({name: row.get(name) for name in names}, default=str))


NO_COLUMNS = RewardColumns()
