"""Each family's fast paths in bf16 on the GPU, against plain transformers in fp32 on the CPU."""

import numpy as np
import pytest
import torch

from rlhf.rollout.samplers import best_sampler
from rlhf.rollout.samplers.packed import PackedSampler
from rlhf.rollout.samplers.stock import PaddedSampler
from tests import families, tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [*families.ONE_OF_EACH_KIND, "qwen3_moe", "deepseek_v3", "nemotron_h"])
def test_a_family_keeps_its_fast_paths_and_learns_in_bf16(name, tmp_path):
    folder = families.save(name, tmp_path)
    ours, plain, packs = tiny.policy(folder, precision="bf16"), families.published(folder), name not in families.HYBRIDS
    ours.stop_ids += range(0, 120, 9)
    sampler = best_sampler(ours)
    episodes = tiny.sample(sampler, [list(range(5, 5 + size)) for size in (3, 9, 30)], 3, 20)
    assert ours.fast_paths() == {"chunked logits": True, "packing": packs, "shared prefixes": packs}
    assert type(sampler) is (PackedSampler if packs else PaddedSampler)
    sequences = [each.sequence for each in episodes]
    expected = torch.cat([tiny.plain_log_probs(plain, sequence)[0] for sequence in sequences]).detach().numpy()
    trained = ours.log_probs(sequences)[:, 0]
    for got in (np.concatenate([each.sampler_log_probs for each in episodes]), trained.detach().cpu().numpy()):
        assert np.abs(got - expected).mean() < 0.05
    trained.sum().backward()
    assert all(each.grad.isfinite().all() for each in ours.parameters) and ours.parameters[-1].grad.any()
