import json
import re
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers
import yaml

from rlhf import RewardConfig, RewardModel, RewardTrainer, SFTConfig, SFTTrainer, UserError, compare, export
from rlhf.cli import main
from rlhf.config import SharedConfig
from rlhf.data.encoding import TokenSequence
from rlhf.exporting.policy import PolicyExport
from rlhf.rollout.config import ReplyConfig
from rlhf.rollout.policies import PolicySet
from tests import tiny
from tests.conftest import FAST

SEQUENCE = TokenSequence.of_completion([0, 9, 30], [40, 50, 60, 1])
REPLIES = ["dog good", "sun rain tea bad", "owl"]


def card_example(folder):
    return re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_an_exported_policy_is_the_trained_one_and_other_loaded_models_are_untouched(
    kind, adapter, sft, policy, tmp_path
):
    loaded = policy(sft(kind).model)
    before = loaded.log_probs_of([SEQUENCE])[0]
    assert export(sft(kind).model, tmp_path / "out", adapter=adapter).largest_difference < 1e-4
    assert (tmp_path / "out" / "adapter_config.json").exists() == adapter
    exported = tiny.plain_log_probs(tiny.plain_model(tmp_path / "out"), SEQUENCE)[0]
    torch.testing.assert_close(exported, before[:, 0], atol=1e-4, rtol=0)
    assert torch.equal(loaded.log_probs_of([SEQUENCE])[0], before)


def test_the_cards_examples_run_without_this_package_or_peft(run, tmp_path):
    for stage in ("ppo", "reward"):
        assert main(["export", str(run / stage), "--output", str(tmp_path / stage)]) == 0
    script = "import os, sys\nsys.modules['rlhf'] = sys.modules['peft'] = None\n"
    script += "".join(f"os.chdir({str(tmp_path / s)!r})\n{card_example(tmp_path / s)}" for s in ("ppo", "reward"))
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=240
    ).stdout
    here = RewardModel(run / "reward", config=SharedConfig(precision="fp32"))(["Where is my parcel?"], ["On its way."])
    assert float(output.splitlines()[-1]) == pytest.approx(here[0], abs=1e-4)
    assert len(output.splitlines()) > 1


def test_the_card_and_the_settings_come_from_the_run_and_hold_no_path(run, tmp_path):
    folder = export(run / "ppo", tmp_path / "out").folder
    card, summary = (folder / "README.md").read_text(), json.loads((run / "ppo" / "summary.json").read_text())
    assert yaml.safe_load(card.split("---")[1])["tags"] == ["rlhf", "sft", "reward", "ppo"]
    assert f"it wins {summary['judge_win_rate']:.0%}" in card and "300 of 301 rows" in card
    assert not any(str(run.parent.parent).encode() in path.read_bytes() for path in folder.iterdir())
    settings = transformers.GenerationConfig.from_pretrained(folder)
    assert (settings.temperature, settings.top_k, settings.eos_token_id) == (0.8, 0, [1])
    assert "owl" in transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        tiny.user("x"), tokenize=False
    )
    judge = export(run / "reward", tmp_path / "judge").folder
    comparison = compare([folder], ["fresh"], judge)
    assert comparison.judge["trained_against"] == [f"{tmp_path.name}/out"] and comparison.unchecked == []
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_an_adapters_card_gives_a_pipeline_its_own_template_and_sampling(run, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := export(run / "ppo", tmp_path / "out", adapter=True).folder)
    temperatures, warper = set(), transformers.TemperatureLogitsWarper
    monkeypatch.setattr(warper, "__call__", lambda me, ids, scores: temperatures.add(me.temperature) or scores)
    monkeypatch.delattr(transformers.TopKLogitsWarper, "__call__")
    exec(card_example(folder), names := {})
    assert temperatures == {0.8} and "owl" in names["generate"].tokenizer.chat_template


def test_a_card_leaves_out_the_stages_of_its_run_that_the_model_did_not_come_from(run, model, tmp_path):
    shutil.copytree(run / "sft", tmp_path / "sft")
    other = RewardTrainer(model("gpt2"), tiny.pairs(30), RewardConfig(**FAST), output=tmp_path / "reward").train()
    header = yaml.safe_load((export(other.model, tmp_path / "out").folder / "README.md").read_text().split("---")[1])
    assert header["tags"] == ["rlhf", "reward"] and "base_model" not in header


def test_a_trained_end_token_that_is_not_the_tokenizers_becomes_its_end_token(tmp_path):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<end>", "<other>").replace("bos_token", "eos_token"))

    def untrained(model):
        model.lm_head.weight[3] = model.lm_head.weight[2]

    start = tiny.save_model(tmp_path / "base", words=tokenizer, edit=untrained)
    tuned = SFTTrainer(start, tiny.questions(40), SFTConfig(**FAST), output=tmp_path / "sft").train()
    exported = transformers.AutoTokenizer.from_pretrained(export(tuned.model, tmp_path / "out").folder)
    assert exported.eos_token == "<other>"
    assert exported.apply_chat_template(tiny.user("x"), tokenize=False) == "<end><turn>user\nx<other>\n"


@pytest.mark.parametrize(
    ("kind", "template", "settings"),
    [
        ("llama", tiny.CHATML, {}),
        ("llama", None, {"system": "owl"}),
        ("gpt2", None, {"lora": None}),
        ("gpt2", None, {"chat": False}),
        ("bloom", tiny.CHATML, {}),
        ("bert", None, {}),
    ],
)
def test_an_exported_reward_model_gives_the_same_differences_under_plain_transformers(
    kind, template, settings, tmp_path
):
    options = {"head": "MaskedLM"} if kind == "bert" else {"words": tiny.tokenizer(template)}
    rows = [{"prompt": f"red {n}", "chosen": f"{tiny.WORDS[n % 5]} good", "rejected": "cat bad"} for n in range(60)]
    start = tiny.save_model(tmp_path / "base", kind, **options)
    trained = RewardTrainer(start, rows, RewardConfig(**FAST | settings), output=tmp_path / "rm").train()
    folder, exact = export(trained.model, tmp_path / "out").folder, SharedConfig(precision="fp32")
    here = torch.tensor(RewardModel(trained.model, config=exact)(["red"] * 3, REPLIES))
    assert abs(trained.temperature - 1) > 0.01

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, batch = transformers.AutoTokenizer.from_pretrained(folder), {"padding": True, "return_tensors": "pt"}
    if kind == "bert" or "chat" in settings:
        inputs = (
            tokenizer(["red"] * 3, REPLIES, **batch)
            if kind == "bert"
            else tokenizer([f"red{r}" for r in REPLIES], **batch)
        )
    else:
        inputs = tokenizer.apply_chat_template(
            [[*tiny.user("red"), {"role": "assistant", "content": r}] for r in REPLIES], **batch
        )
    torch.testing.assert_close(model(**inputs).logits[:, 0].diff(), here.diff(), atol=1e-4, rtol=0)
    assert RewardModel(folder, config=exact)(["red"] * 3, REPLIES) == pytest.approx(here.tolist(), abs=1e-4)


def test_bf16_is_measured_and_an_export_that_differs_leaves_nothing(sft, tmp_path, monkeypatch):
    assert 1e-4 < export(sft().model, tmp_path / "half", precision="bf16").mean_difference < 0.05
    assert {weight.dtype for weight in tiny.weights(tmp_path / "half").values()} == {torch.bfloat16}
    outputs = PolicyExport.exported_outputs
    monkeypatch.setattr(PolicyExport, "exported_outputs", lambda job, folder: outputs(job, folder) + 0.01)
    with pytest.raises(UserError, match="nothing was exported"):
        export(sft().model, tmp_path / "off")
    assert [path.name for path in tmp_path.iterdir()] == ["half"]


def test_mistakes_are_named(run, model, tmp_path):
    for name, output, adapter, message in [
        (run / "ppo", run, False, "in use"),
        (model(), tmp_path, True, "no adapter"),
        (run / "reward", tmp_path, True, "exported merged"),
        (run / "ppo", run / "report.html" / "out", False, "cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            export(name, output, adapter=adapter)


def test_servers_get_no_token_limit_and_chat_gets_the_trained_length(run, tmp_path):
    folder = export(run / "ppo", tmp_path / "out").folder
    assert not {"max_new_tokens", "max_length"} & json.loads((folder / "generation_config.json").read_text()).keys()
    policies = PolicySet([folder], ReplyConfig())
    assert (policies.max_new_tokens, policies.temperature) == (10, 0.8)


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(("kind", "positions"), [("llama", {"max_position_embeddings": 4096}), ("gpt2", {})])
def test_the_cards_example_lets_a_long_reply_end_within_the_models_positions(
    kind, positions, adapter, tmp_path, monkeypatch
):
    start = tiny.save_model(tmp_path / "base", kind, **positions)
    tuned = SFTTrainer(start, tiny.questions(20), SFTConfig(**FAST), output=tmp_path / "sft").train()
    monkeypatch.chdir(folder := export(tuned.model, tmp_path / "out", adapter=adapter).folder)
    sampled = []

    def ends_at_300(probabilities, num_samples):
        sampled.append(40 if len(sampled) < 300 else 1)
        return torch.tensor([sampled[-1:]])

    monkeypatch.setattr(torch, "multinomial", ends_at_300)
    exec(card_example(folder), {})
    assert len(sampled) == 301 if positions else 200 < len(sampled) < 256


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_the_bases_sentencepiece_file_is_carried_over_unless_the_tokenizer_is_another(own_tokenizer, tmp_path):
    start = tiny.save_model(tmp_path / "base")
    (tmp_path / "base" / "tokenizer.model").write_bytes(b"pieces")
    tokenizer = tiny.tokenizer(words=["red", "cat"]) if own_tokenizer else None
    tuned = SFTTrainer(
        start, tiny.questions(20), SFTConfig(**FAST), output=tmp_path / "sft", tokenizer=tokenizer
    ).train()
    copied = [path.read_bytes() for path in export(tuned.model, tmp_path / "out").folder.glob("tokenizer.model")]
    assert copied == ([] if own_tokenizer else [b"pieces"])


@pytest.mark.parametrize("token_rows", [False, True])
def test_an_adapter_that_vllm_refuses_says_so(token_rows, tmp_path, capsys):
    def untrained(model):
        model.lm_head.weight[1] = model.lm_head.weight[2]

    start = tiny.save_model(tmp_path / "base", edit=untrained if token_rows else None)
    SFTTrainer(start, tiny.questions(20), SFTConfig(**FAST), output=tmp_path / "sft").train()
    assert main(["export", str(tmp_path / "sft"), "--adapter", "--output", str(tmp_path / "out")]) == 0
    assert any("trainable_tokens" in key for key in tiny.weights(tmp_path / "out")) == token_rows
    for output in (capsys.readouterr().err, (tmp_path / "out" / "README.md").read_text()):
        assert ("vLLM refuses this adapter" in output) == token_rows


@pytest.mark.parametrize("adapter", [False, True])
def test_a_hub_base_gives_its_sentencepiece_file_to_a_full_fine_tune_and_its_commit_to_an_adapter(
    adapter, tmp_path, monkeypatch
):
    commit = "a" * 40
    name = f"example/pieces{int(adapter)}"  # a name's files are looked up once a process
    repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    tiny.save_model(repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "tokenizer.model").write_bytes(b"pieces")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    config = SFTConfig(**FAST | ({} if adapter else {"lora": None}))
    tuned = SFTTrainer(name, tiny.questions(20), config, output=tmp_path / "sft").train()
    folder = export(tuned.model, tmp_path / "out", adapter=adapter).folder
    assert (folder / "tokenizer.model").read_bytes() == b"pieces"
    assert yaml.safe_load((folder / "README.md").read_text().split("---")[1])["base_model"] == name
    if adapter:
        stored = json.loads((folder / "adapter_config.json").read_text())
        assert (stored["base_model_name_or_path"], stored["revision"]) == (name, commit)
