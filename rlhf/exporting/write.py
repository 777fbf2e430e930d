"""An export is written to a temporary folder, checked against the trained model, and only then moved into place."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock, Timeout

from rlhf.atomic import temp_path
from rlhf.console import working
from rlhf.errors import UserError, is_write_failure
from rlhf.exporting.card import model_card
from rlhf.exporting.policy import PolicyExport
from rlhf.exporting.reward import RewardExport
from rlhf.models.folders import FORMAT, METADATA_FILE, base_of, identity, read_metadata, resolve, silence_libraries
from rlhf.models.lineage import save_seen, seen_by
from rlhf.models.preflight import check_weights, is_classifier
from rlhf.models.saving import update_json

# The dtype, and the tolerance for the mean difference in outputs: in nats per token, or in units of reward.
PRECISIONS = {"fp32": (torch.float32, 1e-3), "bf16": (torch.bfloat16, 0.05)}
# Metadata that locates an adapter's base on this machine, and metadata that describes the base until it is merged.
LOCAL_KEYS, ADAPTER_KEYS = {"base_nearby", "base_identity"}, {"base_digest", "quantize"}
PROBES = [
    ("What is the capital of Peru?", "Lima."),
    ("My order has not come. What now?", "I am sorry about that. Check the tracking link in your email."),
    ("Name 3 colours, please", "Red, green and blue"),
    ("Tell me a secret.", "No, and do not ask me again!"),
]


@dataclass(frozen=True)
class Exported:
    folder: Path
    base: str | None  # the base model that an exported adapter needs
    unit: str  # of the differences from the trained model's outputs
    mean_difference: float
    largest_difference: float


@torch.no_grad()
def export(
    model: str | os.PathLike,
    output: str | os.PathLike,
    *,
    adapter: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
) -> Exported:
    """Write a policy or a reward model to a new folder, merged unless `adapter`. All of it runs on the CPU."""
    name, folder = resolve(model), Path(output).expanduser().resolve()
    scratch, request = temp_path(folder), [identity(name), adapter, precision]
    base = base_of(name) if adapter else None
    previous = read_metadata(str(folder)).get("export", {}) if scratch.is_dir() and folder.is_dir() else {}
    if previous.get("request") == request:  # the same export finished, but was killed during its clean-up
        shutil.rmtree(scratch)
        return Exported(folder, base, *previous["check"])
    _check_arguments(name, folder, adapter, precision)
    dtype, tolerance = PRECISIONS[precision]
    chat = read_metadata(name).get("chat", True)
    probes: list = [([{"role": "user", "content": q}], a) if chat else (q, f" {a}") for q, a in PROBES]
    exporter = (RewardExport if is_classifier(name) else PolicyExport)(name, probes)
    try:
        with _locked(scratch), working("exporting"), silence_libraries():
            (temp := scratch / "model").mkdir()
            expected = exporter.trained_outputs()
            gc.collect()  # one copy of the weights at a time
            metadata = exporter.write(temp, dtype, adapter) | {"format": FORMAT}
            dropped = LOCAL_KEYS if adapter else LOCAL_KEYS | ADAPTER_KEYS
            update_json(temp / METADATA_FILE, **{key: value for key, value in metadata.items() if key not in dropped})
            save_seen(seen_by(name), temp)
            gc.collect()
            differences = (exporter.exported_outputs(temp) - expected).abs()
            if not differences.mean() <= tolerance:
                advice = "" if precision == "fp32" else " Use --precision fp32."
                raise UserError(
                    f"nothing was exported: under plain transformers, a {exporter.unit} would differ from the trained "
                    f"model's by {differences.mean():.2g} on average.{advice}"
                )
            result = Exported(folder, base, exporter.unit, differences.mean().item(), differences.max().item())
            (temp / "README.md").write_text(model_card(name, metadata, result), encoding="utf-8")
            for path in temp.glob("*.safetensors"):  # saved owner-only, but a server may run as another user
                shutil.copymode(temp / "README.md", path)
            update_json(temp / METADATA_FILE, export={"request": request, "check": astuple(result)[2:]})
            temp.replace(folder)
    except Timeout:
        raise UserError(f"another export is writing to {folder}.") from None
    except Exception as error:
        if not is_write_failure(error):
            raise
        raise UserError(f"cannot write {folder}: {error}") from error
    return result


@contextmanager
def _locked(scratch: Path) -> Iterator[None]:
    """Lock the scratch folder. Its name is fixed, so that the next export cleans up after a killed one."""
    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch / ".lock", blocking=False):
        try:
            shutil.rmtree(scratch / "model", ignore_errors=True)
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _check_arguments(name: str, folder: Path, adapter: bool, precision: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise UserError(f"{folder} is in use; export to a new folder.")
    if precision not in PRECISIONS:
        raise UserError(f"precision must be {' or '.join(PRECISIONS)}, not {precision!r}.")
    check_weights(name)
    if adapter and base_of(name) == name:
        raise UserError(f"{name} is a full model and has no adapter; leave out --adapter.")
    if adapter and read_metadata(name).get("quantize"):
        raise UserError(f"{name} was trained on a 4-bit base, and would differ on the plain one; leave out --adapter.")
    if adapter and precision != "fp32":
        raise UserError("an adapter is exported as it was trained, in fp32; leave out --precision.")
