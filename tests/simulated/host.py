"""A process that has a simulated device. One cannot be removed again, so the tests' own process never has any."""

import contextlib
import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pkgutil import resolve_name

KINDS = {"generic": "generic:Generic", "cuda": "cuda:GPU", "mps": "mps:Mac"}
device = None


class Host:
    def __init__(self, kind):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install, (kind,))

    def __call__(self, function, *arguments, gpu=None, may_give_way=False, **keywords):
        """Call a module's function there. What it prints is printed here."""
        result, out, err = self.pool.submit(_call, gpu or {}, function, arguments, keywords).result()
        sys.stdout.write(out)
        sys.stderr.write(err)
        # A fast path that meets a tensor on the wrong device gives way, and the plain one has the same numbers.
        assert may_give_way or "the fast path" not in err
        return result


def _install(kind):
    global device
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "0"}  # a real GPU stays out of it
    from rlhf.models.quantized import import_bnb_safely

    import_bnb_safely()  # so that bitsandbytes takes its kernels for the CPU
    device = resolve_name(f"tests.simulated.{KINDS[kind]}")()


def _call(gpu, function, arguments, keywords):
    from rlhf.console import say_once

    device.reset(**gpu)
    say_once.cache_clear()
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), device:
        result = function(*arguments, **keywords)
    return result, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()
