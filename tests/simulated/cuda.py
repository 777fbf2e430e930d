"""A CUDA GPU, made by replacing the calls that reach the driver. torch's Python, autocast and accelerate are real."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from torch._decomp import decomposition_table

from tests.simulated.autograd import Engine
from tests.simulated.tensors import Device, aten, mapped, tensors_in

GPUS = {"H100": ((9, 0), 80), "T4": ((7, 5), 15), "V100": ((7, 0), 16)}  # compute capability, GiB
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class GPU(Device):
    def __init__(self):
        super().__init__("cuda")
        self.capture, self.replays = None, 0
        self.reset()
        torch._C._ensureCUDADeviceGuardSet()
        del os.environ["CUDA_VISIBLE_DEVICES"]
        torch.autograd.Variable._execution_engine = Engine()
        torch.compiler.set_stance("force_eager")  # Triton's kernels need a real GPU
        for choice in ("flash", "mem_efficient", "cudnn"):  # sdpa would ask the driver from C++
            getattr(torch.backends.cuda, f"enable_{choice}_sdp")(False)
        torch._C._get_flash_sdp_enabled = lambda: True
        self.kernels = torch.library.Library("aten", "IMPL")
        self.kernels.impl("_flash_attention_forward", _flash_forward, "CPU")
        self.kernels.impl("_flash_attention_backward", _flash_backward, "CPU")
        backward = aten._fused_rms_norm_backward.default
        self.kernels.impl(backward, decomposition_table[backward], "CPU")
        self._replace_driver()

    def reset(self, name="H100", free=None):
        """Become this GPU, with so many bytes free."""
        self.name, (self.capability, gib) = name, GPUS[name]
        self.total, self.free = gib << 30, gib << 30 if free is None else free

    def _replace_driver(self):
        def nothing(*_, **__):
            return 0

        def properties(index):
            major, minor = self.capability
            return SimpleNamespace(name=self.name, major=major, minor=minor, total_memory=self.total)

        def fraction(index):
            assert index == 0
            return 1.0

        idle = "init getDevice setDevice setStream synchronize emptyCache isCurrentStreamCapturing"
        calls = dict.fromkeys(idle.split(), nothing) | {
            "getDeviceCount": lambda: 1,
            "getCurrentStream": lambda index: (0, 0, 1),
            "getMemoryFraction": fraction,
            "memoryStats": lambda index: {},
        }
        for name, call in calls.items():
            setattr(torch._C, f"_cuda_{name}", call)
        torch._C._host_emptyCache = nothing
        stream = SimpleNamespace(device=self.device, stream_id=0, device_index=0, device_type=1)
        vars(torch.cuda).update(
            _exchange_device=nothing,
            _maybe_exchange_device=nothing,
            _get_device_properties=properties,
            _cudart=SimpleNamespace(cudaMemGetInfo=lambda index: (self.free, self.total)),
            default_generators=(torch.Generator(),),
            Stream=lambda *_, **__: stream,
            CUDAGraph=lambda: Graph(self),
        )

    def launch(self, operation, arguments, keywords, crosses):
        if f"sm_{self.capability[0]}{self.capability[1]}" not in torch._C._cuda_getArchFlags():
            raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
        if "varlen" in str(operation) and self.capability < (8, 0):
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if operation in (aten._softmax.default, aten._log_softmax.default) and arguments[2]:
            arguments = (arguments[0].float(), arguments[1], False)  # only CUDA's kernel converts as it goes
        if self.capture is None or operation.is_view:
            return operation(*arguments, **keywords)
        masks = any(each.dtype == torch.bool for each in tensors_in(arguments[1:2]))
        if crosses or (masks if "index" in str(operation) else WAITING & set(operation.tags)):
            raise RuntimeError(f"operation not permitted when stream is capturing: {operation}")
        result = arguments[0] if operation._schema.is_mutable else _unfilled(operation, arguments, keywords)
        self.capture.append((operation, arguments, keywords, result))
        return result


class Graph:
    """As in CUDA, a capture runs no kernel, and a replay runs them on the same memory with none of their Python."""

    def __init__(self, gpu):
        self.gpu, self.kernels = gpu, []

    def capture_begin(self, *_, **__):
        self.gpu.capture = self.kernels

    def __getattr__(self, name):
        return None

    def capture_end(self):
        self.gpu.capture = None

    def replay(self):
        self.gpu.replays += 1
        with torch._C._DisableTorchDispatch():
            for operation, arguments, keywords, result in self.kernels:
                for place, value in zip(tensors_in(result), tensors_in(operation(*arguments, **keywords)), strict=True):
                    if place is not value:
                        place.copy_(value)


def _unfilled(operation, arguments, keywords):
    shapes, options = mapped(lambda tensor: tensor.to("meta"), (arguments, keywords))
    result = operation(*shapes, **options | ({"device": "meta"} if options.get("device") else {}))
    return mapped(lambda tensor: torch.empty_like(tensor, device="cpu"), result)


def flash(query, key, value, query_ends, key_ends, *, scale, window_size_left, window_size_right, **_):
    """What FlashAttention documents: each sequence alone, with its window aligned at the last query and key."""
    assert window_size_right == 0
    outputs = []
    pieces = (x.split(ends.diff().tolist()) for x, ends in ((query, query_ends), (key, key_ends), (value, key_ends)))
    for q, k, v in zip(*pieces, strict=True):
        behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        visible = (behind >= 0) & ((behind <= window_size_left) | (window_size_left < 0))
        heads = (x.transpose(0, 1).float() for x in (q, k, v))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype).contiguous()


def _flash_forward(query, key, value, query_ends, key_ends, most_queries, most_keys, *_, **options):
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends.diff().max(), key_ends.diff().max()) == (most_queries, most_keys)
    return flash(query, key, value, query_ends, key_ends, **options), *(torch.zeros(2) for _ in range(4))


def _flash_backward(slope, query, key, value, output, log_sums, query_ends, key_ends, *_, **options):
    def slopes():
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        return torch.autograd.grad(flash(*inputs, query_ends, key_ends, **options), inputs, slope)

    with ThreadPoolExecutor(1) as thread:  # this one is below autograd
        return thread.submit(slopes).result()
