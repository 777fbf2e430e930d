"""Resolving model names and folders, and reading their files without loading any weights."""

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
METADATA_FILE = "rlhf.json"
FORMAT = 1
# No pickle and no remote code. transformers would otherwise fetch kernels from the Hub, and run them.
SAFE_LOADING = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
SAMPLES_PER_FILE, SAMPLE_BYTES = 256, 1 << 16


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Silence the libraries' warnings and progress bars. We check what matters in them, such as missing weights."""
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
    """Turn a failure to read the model into a user error."""
    # Some users set a huge timeout to mean none, and that overflows when the Hub client opens a connection.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86400)
    try:
        with silence_libraries():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"cannot load the model {name}: {cause}\nA model is a Hub name or a folder, with safetensors weights."
        ) from error


def resolve(model: str | os.PathLike) -> str:
    """Leave a Hub name unchanged, make a folder absolute, and map a stage's folder to the model inside it."""
    path = Path(model).expanduser()
    if (stage := StageFolder(path)).kind:
        if not stage.finished:
            raise UserError(f"the stage in {path} has not finished; run it again to finish it.")
        path = stage.model
    return str(path.resolve()) if path.is_dir() or path.is_absolute() else os.fspath(model)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `org/model@revision` in two. A folder has no revision."""
    repository, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
    return repository, revision or None


def pretrained_args(name: str) -> dict[str, Any]:
    """The `from_pretrained` arguments that identify this model."""
    return dict(zip(("pretrained_model_name_or_path", "revision"), split_revision(name), strict=True))


def pinned(name: str) -> str:
    """Append the current commit to a Hub model's name. A folder is returned unchanged."""
    path = None if Path(name).is_absolute() else find_file(name, "config.json") or find_file(name, ADAPTER_CONFIG)
    return f"{split_revision(name)[0]}@{path.parent.name}" if path else name


def cached_commits(name: str) -> list[str]:
    """The other revisions of a Hub model that are in the local cache."""
    path = None if Path(name).is_absolute() else find_file(name, "config.json")
    others = sorted(other.parent for other in path.parents[1].glob("*/config.json") if other != path) if path else []
    return [f"{split_revision(name)[0]}@{other.name}" for other in others]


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
        path = cached_file(
            repository,
            file,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return Path(path) if path else None


def read_json(name: str, file: str) -> dict[str, Any]:
    path = find_file(name, file)
    with reading_model(name):
        return json.loads(path.read_bytes()) if path else {}


def read_adapter_config(name: str) -> dict[str, Any]:
    """Empty if the model is not an adapter."""
    return read_json(name, ADAPTER_CONFIG)


def read_metadata(name: str) -> dict[str, Any]:
    """The metadata (rlhf.json) saved with a model that this package trained. Empty for any other model."""
    metadata = read_json(name, METADATA_FILE)
    check_format(metadata, FORMAT, name)
    return metadata


def is_calibrated(metadata: dict[str, Any]) -> bool:
    """Whether this metadata belongs to a reward model that this package trained."""
    return "calibration" in metadata


def base_of(name: str) -> str:
    """An adapter's base model, or `name` itself if it is not an adapter."""
    adapter = read_adapter_config(name)
    if not (base := adapter.get("base_model_name_or_path")):
        return name
    if not Path(base).is_absolute():
        base = resolve(base)
        return f"{base}@{adapter['revision']}" if adapter.get("revision") and not Path(base).is_absolute() else base
    # If the project was moved or copied, the base is still at the same path relative to the adapter.
    metadata, recorded = read_metadata(name), Path(base)
    relative = [Path(name, metadata["base_nearby"]).resolve()] if "base_nearby" in metadata else []
    same_name = [] if relative or recorded.is_dir() else [folder / recorded.name for folder in Path(name).parents]
    candidates = dict.fromkeys([*relative, recorded, *same_name])
    existing = [str(path) for path in candidates if (path / "config.json").is_file()]
    matching = [path for path in existing if len(existing) > 1 and identity(path) == metadata.get("base_identity")]
    return [*matching, *existing, base][0]


def read_config(name: str) -> Any:
    with reading_model(name):
        return AutoConfig.from_pretrained(**pretrained_args(base_of(name)), trust_remote_code=False)


def identity(name: str) -> str:
    """A Hub model's name, or a digest of a folder's content, which survives a move. Large files are sampled."""
    if not Path(name).is_dir():
        return split_revision(name)[0]
    digest = hashlib.sha256()
    for path in sorted(Path(name).iterdir()):
        if path.suffix in (".safetensors", ".json", ".jinja"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES_PER_FILE)):
                    file.seek(start)
                    digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
