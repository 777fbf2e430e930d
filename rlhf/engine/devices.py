"""Choosing the device and the precision, and diagnosing a GPU that is present but that torch cannot use."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch

from rlhf.console import say
from rlhf.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"
REINSTALL = "Install a build of torch for {}; https://pytorch.org/get-started/locally/ gives the command."
USE_CPU = "To run on the CPU instead, set the environment variable ACCELERATE_USE_CPU=1."


def best_dtype(device: torch.device) -> torch.dtype:
    """The dtype for `precision: auto`. It is bf16 only where that is native: emulated bf16 is slower than fp32."""
    match device.type:
        case "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        case "mps":
            return torch.bfloat16
        case "cpu" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
            return torch.bfloat16
    return torch.float32


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    precision = next(precision for precision, candidate in DTYPES.items() if candidate == dtype)
    return f"Device: {device}{name}. Precision: {precision}."


def check_device(device: torch.device) -> torch.device:
    """Check that a kernel runs on the device. Returns it with its index, which accelerate omits for one process."""
    try:
        result = torch.ones(1, device=device) + 1
        result.item()
    except RuntimeError as error:
        cause, remedy = str(error).strip().splitlines()[0], "Check that no other process holds all of its memory."
        if "no kernel image" in cause:
            major, minor = torch.cuda.get_device_capability(device)
            built_for = ", ".join(torch.cuda.get_arch_list())
            cause = f"the {torch.cuda.get_device_name(device)} is sm_{major}{minor}, and it was built for {built_for}"
            remedy = REINSTALL.format("a CUDA version that supports this GPU")
        raise UserError(f"torch {torch.__version__} cannot use {device}: {cause}.\n{remedy}\n{USE_CPU}") from error
    return result.device


@cache
def check_for_unusable_gpu() -> None:
    """Fail or warn if the machine has a GPU although torch found none, since torch would silently use the CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    has_gpu, output = _query_nvidia_smi()
    if has_gpu:
        name, _, driver = output.rpartition(", ")
        reason = _why_cuda_is_unavailable(driver)
        raise UserError(f"torch {torch.__version__} cannot use this machine's {name}: {reason}\n{USE_CPU}")
    # Only a warning: a container lists all of its host's GPUs, even those that it was deliberately not given.
    if any(map(_is_nvidia_gpu, PCI_DEVICES.glob("*"))):
        say(
            f"This machine has an NVIDIA GPU, but its driver does not respond ({output}), so the CPU is used. "
            "Install NVIDIA's driver and reboot; give a container the GPU with `--gpus all`.",
            "yellow",
        )
    elif shutil.which("rocm-smi") and not torch.version.hip:
        say(f"This machine has ROCm and torch does not, so the CPU is used. {REINSTALL.format('ROCm')}", "yellow")
    elif torch.backends.mps.is_built():
        say("torch cannot use this Mac's GPU, so the CPU is used. It needs macOS 14 or later, outside a VM.", "yellow")


def _why_cuda_is_unavailable(driver: str) -> str:
    if not (needed := torch.version.cuda):
        return f"this build has no CUDA support.\n{REINSTALL.format('CUDA')}"
    message = f"it was built for CUDA {needed}, which does not start under driver {driver}.\n"
    message += f"Update the driver. Or keep it: {REINSTALL.format('the CUDA version that `nvidia-smi` shows')}"
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        message += f" Also check that CUDA_VISIBLE_DEVICES={visible} names a GPU."
    return message


def _query_nvidia_smi() -> tuple[bool, str]:
    """Whether nvidia-smi reports a GPU, and the first line of its output: "name, driver version", or an error."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False, "nvidia-smi does not run"
    line = (process.stdout + process.stderr).strip().partition("\n")[0]
    return process.returncode == 0 and ", " in line, line


def _is_nvidia_gpu(folder: Path) -> bool:
    try:
        return (folder / "vendor").read_text().strip() == NVIDIA and (folder / "class").read_text()[:4] == DISPLAY_CLASS
    except OSError:
        return False
