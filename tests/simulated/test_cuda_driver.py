"""What only CUDA takes, on a simulated GPU. tests/cuda has the same paths on real kernels."""

from contextlib import suppress

import kernels
import numpy as np
import pytest
import torch

from rlhf import UserError
from rlhf.engine.cuda import varlen
from rlhf.engine.distributed import DistributedContext
from rlhf.rollout.samplers import best_sampler
from tests import tiny
from tests.engine.test_network import sequences
from tests.rollout.test_sampler import PROMPTS, tokens
from tests.simulated import cuda, host
from tests.simulated.test_product import METHODS, command, train
from tests.trainers.test_runs import metrics

pytestmark = pytest.mark.simulated


@pytest.fixture
def gpu(on):
    return on("cuda")


def log_probs_and_gradients(folder, precision):
    ours = tiny.policy(folder, precision=precision, lora=None)
    host.device.operations.clear()
    got = ours.log_probs(sequences(), 0.7)[:, 0]
    got.sum().backward()
    slopes = torch.cat([parameter.grad.flatten() for parameter in ours.parameters])
    return got.detach().cpu(), slopes.cpu(), "torch_attn._varlen_attn_backward" in host.device.operations


@pytest.mark.parametrize(("name", "error"), [("H100", 0.03), ("T4", 0.004)])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text", "bloom"])
def test_half_precision_matches_plain_transformers(kind, name, error, gpu, model):
    got, slopes, varlen = gpu(log_probs_and_gradients, model(kind), "auto", gpu={"name": name})
    plain = tiny.plain_model(model(kind))
    expected = torch.cat([tiny.plain_log_probs(plain, sequence, 0.7)[0] for sequence in sequences()])
    expected.sum().backward()
    expected_slopes = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])
    assert (got - expected).norm() < error / 3 * expected.norm()
    assert (slopes - expected_slopes).norm() < error * expected_slopes.norm()
    assert varlen == (name == "H100" and kind != "bloom")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("kind", "gpu_", "device"),
    [
        ("cuda", {"name": "H100"}, "cuda:0 (H100). Precision: bf16"),
        ("cuda", {"name": "T4"}, "cuda:0 (T4). Precision: fp16"),
        ("mps", {}, "mps:0. Precision: bf16"),
    ],
    ids=["H100", "T4", "Mac"],
)
def test_every_stage_trains_in_the_precision_that_auto_picks(
    kind, gpu_, device, method, on, sft, reward, tmp_path, capsys
):
    start = method, sft().model, reward().model
    on(kind)(train, *start, tmp_path / "there", precision="auto", gpu=gpu_)
    assert f"Device: {device}." in capsys.readouterr().err
    train(*start, tmp_path / "here")
    there, here = metrics(tmp_path / "there"), metrics(tmp_path / "here")
    assert all(not row["skipped"] and row.get("sampler_gap", 0) < 0.05 for row in there)
    assert ("loss_scale" in there[-1]) == ("fp16" in device)
    if "reward" not in here[0]:  # in PPO, rounding may change a sampled token
        for name in ("loss", "grad_norm"):
            assert [row[name] for row in there] == pytest.approx([row[name] for row in here], rel=0.1)


def replies(folder, graphs):
    ours = tiny.policy(folder, precision="bf16", cuda_graphs=graphs)
    ours.stop_ids += range(20, 30)
    host.device.replays = 0
    return tokens(tiny.sample(best_sampler(ours), PROMPTS, 3, 20)), host.device.replays


@pytest.mark.parametrize("kind", tiny.PACKED)
def test_a_decode_step_never_waits_for_the_device_and_replays_as_a_graph(kind, gpu, model):
    (eager, none), (replayed, count) = (gpu(replies, model(kind), graphs) for graphs in (False, True))
    assert replayed == eager and (none, count) == (0, 19)


def with_broken(part, function, *arguments):
    broken = {
        "capture": (cuda.Graph, "capture_end", lambda graph: setattr(graph.gpu, "capture", None) or 1 / 0),
        "replay": (cuda.Graph, "replay", lambda graph: None),
        "flash": (cuda, "flash", lambda query, *_, **__: query),
    }
    varlen.varlen_is_supported.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*broken[part])
            return function(*arguments)
    finally:
        varlen.varlen_is_supported.cache_clear()


@pytest.mark.parametrize(("part", "cause"), [("capture", "failed with"), ("replay", "differs by")])
def test_a_graph_that_fails_or_disagrees_gives_way(part, cause, gpu, model, capsys):
    assert gpu(with_broken, part, replies, model(), True, may_give_way=True) == gpu(replies, model(), False)
    assert capsys.readouterr().err.count(f"does not use a CUDA graph: the fast path {cause}") == 1


def test_an_attention_kernel_that_disagrees_gives_way(gpu, model, capsys):
    got, _, varlen = gpu(with_broken, "flash", log_probs_and_gradients, model(), "bf16", may_give_way=True)
    assert not varlen and "masked blocks: the fast path" in capsys.readouterr().err
    torch.testing.assert_close(got, gpu(log_probs_and_gradients, model(), "bf16")[0], atol=0.1, rtol=0)


def budgets(folder):
    budget = tiny.policy(folder).budget
    with torch.no_grad():
        scoring = budget.tokens(chunked=True)
    return np.array([budget.tokens(chunked=True), scoring, budget.cached_tokens()])


def test_the_budgets_follow_the_free_memory(gpu, model):
    none, little, twice = (gpu(budgets, model(), gpu={"free": free}) for free in (0, 20_000_000, 40_000_000))
    assert (twice > 1.9 * little).all() and (np.diff(little) > 0).all() and none[0] == 1


def test_a_gpu_that_torch_has_no_kernels_for_is_named_before_anything_is_written(gpu, model, tmp_path, capsys):
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(9))
    (tmp_path / "recipe.yaml").write_text(f"model: {model()}\noutput: run\nsft: {{data: qa.jsonl}}")
    assert gpu(command, "run", tmp_path / "recipe.yaml", gpu={"name": "V100"}) == 2
    said = capsys.readouterr().err
    assert "the V100 is sm_70, and it was built for sm_75" in said and "Install a build of torch" in said
    assert not (tmp_path / "run").exists()


def first_log_probs(folder, precision):
    try:
        return tiny.policy(folder, precision=precision).log_probs(sequences()).detach().cpu()
    except UserError as error:
        return str(error)


def test_a_model_that_overflows_in_fp16_runs_in_fp32_unless_fp16_was_asked_for(gpu, tmp_path, capsys):
    def enlarge(model):
        for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
            layer.weight *= 1000

    folder, t4 = tiny.save_model(tmp_path, edit=enlarge), {"name": "T4"}
    torch.testing.assert_close(gpu(first_log_probs, folder, "auto", gpu=t4), first_log_probs(folder, "fp32"))
    assert "overflows in fp16, so it runs in fp32" in capsys.readouterr().err
    assert "set precision to fp32" in gpu(first_log_probs, folder, "fp16", gpu=t4)


def hub_kernels_asked_for(folder):
    asked = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.LayerRepository, "load", lambda repository: asked.append(str(repository)) or 1 / 0)
        tiny.policy(folder)
        ours = list(asked)
        with suppress(ZeroDivisionError):
            tiny.plain_model(folder).to("cuda").train()
    return ours, asked


def test_no_kernel_is_fetched_from_the_hub_as_plain_transformers_would(gpu, model):
    ours, plain = gpu(hub_kernels_asked_for, model())
    assert plain and not ours


def planned(recipe):
    assert command("plan", recipe) == 0
    return str(DistributedContext().device)


def test_a_plan_is_for_the_gpu_that_is_here(gpu, model, tmp_path, capsys):
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(9))
    (tmp_path / "recipe.yaml").write_text(f"model: {model()}\nsft: {{data: qa.jsonl}}")
    assert gpu(planned, tmp_path / "recipe.yaml", gpu={"name": "T4"}) == "cuda:0"
    assert "1 x 15 GiB of GPU" in capsys.readouterr().out
