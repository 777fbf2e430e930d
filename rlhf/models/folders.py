"""What a model's name or folder holds, found without loading its weights."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from safetensors import SafetensorError
from transformers import AutoConfig
from transformers.utils import cached_file, logging

from rlhf.errors import UserError
from rlhf.jsonvalues import check_format
from rlhf.runs.folder import StageFolder

ADAPTER_CONFIG = "adapter_config.json"
NOTES = "rlhf.json"
ADAPTER_NOTES = ("base_digest", "base_identity", "quantize")  # about its base, so they end when it is merged
FORMAT = 1
# No pickle and no remote code. transformers would otherwise fetch kernels from the Hub, and run them.
SAFE_LOADING = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
SAMPLES_A_FILE, SAMPLE_BYTES = 256, 1 << 16


@contextmanager
def quietly() -> Iterator[None]:
    """Without the libraries' reports and bars. What matters in them, such as missing weights, is checked here."""
    verbosity, bars = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(bars)


def _no_bar(factory: Any, args: tuple, kwargs: dict) -> Any:
    return factory(*args, **{**kwargs, "disable": True})


@contextmanager
def reading_model(name: str) -> Iterator[None]:
    """Report a model that cannot be read as the user's mistake."""
    # A timeout of weeks, as some set to mean none, overflows when the Hub's client opens a connection.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86400)
    try:
        with quietly():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"cannot load the model {name}: {cause}\nA model is a Hub name or a folder, with safetensors weights."
        ) from error


def resolve(model: str | os.PathLike) -> str:
    """A Hub name as it is, a folder in full, and a stage's folder as the model inside it."""
    path = Path(model).expanduser()
    if (stage := StageFolder(path)).kind:
        if not stage.finished:
            raise UserError(f"the stage in {path} has not finished; run it again to finish it.")
        path = stage.model
    return str(path.resolve()) if path.is_dir() or path.is_absolute() else os.fspath(model)


def split_revision(name: str) -> tuple[str, str | None]:
    """`org/model@revision` as its two parts. A folder has no revision."""
    repository, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
    return repository, revision or None


def located(name: str) -> dict[str, Any]:
    """The arguments by which `from_pretrained` finds it."""
    return dict(zip(("pretrained_model_name_or_path", "revision"), split_revision(name), strict=True))


def pinned(name: str) -> str:
    """A Hub model's name with the commit that it now stands for. A folder stays as it is."""
    path = None if Path(name).is_absolute() else find_file(name, "config.json") or find_file(name, ADAPTER_CONFIG)
    return f"{split_revision(name)[0]}@{path.parent.name}" if path else name


def cached_commits(name: str) -> list[str]:
    """The other versions of a Hub model that this machine still has."""
    path = None if Path(name).is_absolute() else find_file(name, "config.json")
    others = sorted(each.parent for each in path.parents[1].glob("*/config.json") if each != path) if path else []
    return [f"{split_revision(name)[0]}@{each.name}" for each in others]


def find_file(name: str, file: str) -> Path | None:
    if not Path(name).is_absolute():
        return _hub_file(name, file)
    if not Path(name).is_dir():
        raise UserError(f"there is no model folder {name}.")
    return path if (path := Path(name, file)).is_file() else None


@cache
def _hub_file(name: str, file: str) -> Path | None:
    repository, revision = split_revision(name)
    with reading_model(name):
        found = cached_file(
            repository,
            file,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return Path(found) if found else None


def read_json(name: str, file: str) -> dict[str, Any]:
    path = find_file(name, file)
    with reading_model(name):
        return json.loads(path.read_bytes()) if path else {}


def read_notes(name: str) -> dict[str, Any]:
    """What this package recorded beside a model that it trained; nothing for any other model."""
    notes = read_json(name, NOTES)
    check_format(notes, FORMAT, name)
    return notes


def is_calibrated(notes: dict[str, Any]) -> bool:
    """Whether these are the notes of a reward model that was trained here."""
    return "calibration" in notes


def base_of(name: str) -> str:
    """The model that an adapter sits on, or the name itself for a whole model."""
    adapter = read_json(name, ADAPTER_CONFIG)
    if not (base := adapter.get("base_model_name_or_path")):
        return name
    if not Path(base).is_absolute():
        base = resolve(base)
        return f"{base}@{adapter['revision']}" if adapter.get("revision") and not Path(base).is_absolute() else base
    # In a project that has been moved or copied as a whole, the base is where it was as seen from the adapter.
    notes, recorded = read_notes(name), Path(base)
    nearby = [Path(name, notes["base_nearby"]).resolve()] if "base_nearby" in notes else []
    by_name = [] if nearby or recorded.is_dir() else [folder / recorded.name for folder in Path(name).parents]
    found = [str(each) for each in dict.fromkeys([*nearby, recorded, *by_name]) if (each / "config.json").is_file()]
    same = [each for each in found if len(found) > 1 and identity(each) == notes.get("base_identity")]
    return [*same, *found, base][0]


def read_config(name: str) -> Any:
    with reading_model(name):
        return AutoConfig.from_pretrained(**located(base_of(name)), trust_remote_code=False)


def identity(name: str) -> str:
    """A Hub model's name, or a digest of a folder that survives a move. Large files are sampled."""
    if not Path(name).is_dir():
        return split_revision(name)[0]
    digest = hashlib.sha256()
    for path in sorted(Path(name).iterdir()):
        if path.suffix in (".safetensors", ".json", ".jinja"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES_A_FILE)):
                    file.seek(start)
                    digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
