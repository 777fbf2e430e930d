"""The simulated devices refuse what real ones do. Otherwise the other tests here would show nothing."""

import sys
from types import ModuleType

import pytest
import torch

from rlhf.models import quantized
from tests.simulated import host
from tests.simulated.host import KINDS

pytestmark = pytest.mark.simulated


def evaluate(expression):
    return eval(expression, {"torch": torch, "cpu": torch.ones(2), "there": torch.ones(2, device=host.device.device)})


@pytest.mark.parametrize(
    "expression",
    ["cpu + there", "torch.cat([there, cpu])", "cpu[there.long()]", "cpu[0].add_(there[0])", "there.numpy()"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_on_the_wrong_device_is_refused(kind, expression, on):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|numpy"):
        on(kind)(evaluate, expression)


@pytest.mark.parametrize(
    ("kind", "expression", "message"),
    [
        ("cuda", "torch.cuda.get_per_process_memory_fraction(torch.device('cuda'))", "specified index"),
        ("mps", "torch.nn.utils.get_total_norm([there], foreach=True)", "can't use the foreach API on mps"),
        ("mps", "there.double()", "float64"),
        ("mps", "there.mode()", "not currently implemented"),
    ],
)
def test_what_one_kind_of_device_lacks_is_refused(kind, expression, message, on):
    with pytest.raises(Exception, match=message):
        on(kind)(evaluate, expression)


def kernels_fetched_on_a_new_mac():
    from bitsandbytes.backends.mps import ops

    fetched, hub = [], ModuleType("kernels")
    hub.get_kernel = lambda *arguments, **_: fetched.append(arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", hub)
        patch.setattr(ops, "_kernel_load_failed", False)  # as on macOS 26
        quantized.import_bnb_safely.__wrapped__()
        ops._get_kernel()
    return fetched


def test_bitsandbytes_fetches_no_kernel_on_a_mac(on):
    assert on("mps")(kernels_fetched_on_a_new_mac) == []
