"""Short names for models, for tables and for the `model` and `annotator` of a comparison."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlhf.models.folders import resolve
from rlhf.runs.folder import StageFolder


def short_names(models: Sequence[str | os.PathLike]) -> list[str]:
    """A Hub model's name, or a folder's last two parts, as in `support/ppo`. No two names are the same."""
    short = [
        StageFolder.holding(path).short_name if (path := Path(resolve(model))).is_absolute() else os.fspath(model)
        for model in models
    ]
    counts = Counter(name for name, _ in set(zip(short, map(resolve, models), strict=True)))
    names = [os.fspath(model) if counts[name] > 1 else name for model, name in zip(models, short, strict=True)]
    return [f"{name} ({n + 1})" if (n := names[:at].count(name)) else name for at, name in enumerate(names)]
