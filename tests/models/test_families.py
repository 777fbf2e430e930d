"""Every family through every stage, against plain transformers and peft. `pytest -m slow` has those that CI leaves."""

import contextlib
import functools
import io
import re

import numpy as np
import peft
import pytest
import torch

from docs.write_families import PAGE, row
from rlhf import RewardConfig, RewardModel, RewardTrainer
from rlhf.cli import main
from rlhf.config import SharedConfig
from rlhf.data.records import Reply
from rlhf.rollout.samplers import best_sampler
from rlhf.rollout.samplers.packed import PackedSampler
from rlhf.rollout.samplers.stock import PaddedSampler
from tests import families, tiny
from tests.engine.test_network import assert_matches_plain

EVERY = [
    pytest.param(name, marks=[] if name in families.ONE_OF_EACH_KIND else pytest.mark.slow)
    for name in families.DECODERS
]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda name: families.save(name, tmp_path_factory.mktemp(name)))


def card_output(folder):
    """Run the code that a model card shows."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


@pytest.mark.parametrize("name", [*EVERY, *families.RARE])
def test_every_stage_and_export_on_default_settings(name, family, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(40))
    tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(40))
    (tmp_path / "recipe.yaml").write_text(f"""
model: {family(name)}
output: run
precision: fp32
sft: {{data: qa.jsonl, learning_rate: 1e-2}}
reward: {{data: votes.jsonl, learning_rate: 1e-2}}
dpo: {{max_new_tokens: 6}}
ppo: {{iterations: 2, max_new_tokens: 6, require_useful_reward: false, guard: null, critic: separate}}
compare: false
""")
    assert main(["run", "recipe.yaml"]) == 0
    for arguments in ("run/ppo --output policy", "run/dpo --output adapter --adapter", "run/reward --output reward"):
        assert main(["export", *arguments.split()]) == 0
    assert "the fast path" not in capsys.readouterr().err or name == "rwkv"
    assert name.endswith("longrope") or all(
        row["sampler_gap"] < 1e-3 for row in tiny.rows_of(tmp_path / "run/ppo/metrics.jsonl")
    )

    sequence = tiny.policy(family(name)).encoder.turn(tiny.user("red cat"), Reply("blue dog"))
    by_peft = peft.PeftModel.from_pretrained(families.published(family(name)), tmp_path / "run/ppo/model")
    models = families.published(family(name)), by_peft, families.published(tmp_path / "policy")
    untouched, adapted, merged = (tiny.plain_log_probs(model, sequence)[0] for model in models)
    ours = tiny.policy(tmp_path / "run/ppo/model").log_probs([sequence])[:, 0]
    assert (adapted - untouched).abs().max() > 0.01
    torch.testing.assert_close([adapted, merged], [ours, ours], atol=2e-4, rtol=0)

    config = SharedConfig(precision="fp32")
    scores = [
        RewardModel(at, config=config)(["Where is my parcel?"], ["On its way."])[0] for at in ("run/reward", "reward")
    ]
    assert [float(card_output(tmp_path / "reward"))] * 2 == pytest.approx(scores, abs=1e-3)
    assert card_output(tmp_path / "policy") and card_output(tmp_path / "adapter")


@pytest.mark.parametrize("name", families.DECODERS)
def test_each_family_gets_its_fast_paths_and_they_match_plain_transformers(name, family):
    ours, plain, packs = (
        tiny.policy(family(name), lora=None),
        families.published(family(name)),
        name not in families.HYBRIDS,
    )
    assert ours.fast_paths() == {"chunked logits": True, "packing": packs, "shared prefixes": packs}
    assert_matches_plain(ours, plain)

    prompts, widths = [list(range(5, 5 + size)) for size in (3, 9, 30)], []
    ours.stop_ids += range(0, 120, 9)
    sampler = best_sampler(ours)
    episodes = tiny.sample(sampler, prompts, 3, 12, 0.7, lambda tokens: widths.append(len(tokens)))
    assert type(sampler) is (PackedSampler if packs else PaddedSampler)
    assert widths[-1] < widths[0] or name.endswith("longrope")
    assert row(name, family(name), sampler) in PAGE.read_text(), "run python -m docs.write_families"
    for each in episodes:
        np.testing.assert_allclose(
            each.sampler_log_probs, tiny.plain_log_probs(plain, each.sequence, 0.7)[0].detach(), atol=2e-4
        )


@pytest.mark.parametrize("name", families.ENCODERS)
def test_an_encoder_becomes_a_reward_model_and_is_exported(name, family, tmp_path):
    config = RewardConfig(precision="fp32", learning_rate=1e-2)
    trained = RewardTrainer(family(name), tiny.pairs(60), config, output=tmp_path / "reward").train().model
    assert main(["export", str(trained), "--output", str(tmp_path / "out")]) == 0
    expected = RewardModel(trained, config=config)(["Where is my parcel?"], ["On its way."])[0]
    assert float(card_output(tmp_path / "out")) == pytest.approx(expected, abs=1e-3)
