"""Store a release's files for test_released.py. In a checkout of that release: python PATH/make.py NEW_FOLDER

The base model has a Hub name, in a cache of its own, so that no stored file names a local path.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

BASE, COMMIT = "example/tiny-llama", "0" * 40
RECIPE = f"""model: {BASE}
system: owl
precision: fp32
lora: {{rank: 2}}
sft: {{data: answers.jsonl, learning_rate: 1e-2, epochs: 4}}
reward: {{data: comparisons.jsonl, learning_rate: 1e-2, epochs: 4}}
dpo: {{learning_rate: 1e-3, max_new_tokens: 8, eval_replies: 8}}
ppo:
  iterations: 4
  prompts_per_iteration: 4
  max_new_tokens: 8
  learning_rate: 3e-3
  eval_size: 8
  require_useful_reward: false
  guard: {{replies: 8}}
compare: {{limit: 8, best_of: 2}}
"""


def store():
    from rlhf import RewardModel
    from rlhf.cli import main
    from rlhf.engine.optimizer import Optimizer
    from tests import tiny

    def run(command):
        assert main(command.split()) == 0

    cached = Path("hub", "models--" + BASE.replace("/", "--"))
    tiny.save_model(cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    Path("recipe.yaml").write_text(RECIPE)
    tiny.write_rows(Path("answers.jsonl"), tiny.questions(60))
    votes = [row | {"annotator": "model:rule", "id": str(n)} for n, row in enumerate(tiny.pairs(80))]
    votes[0] |= {"ranks": [1, 1], "weight": 2.0, "meta": {"note": "caf\u00e9"}}
    votes[1] |= {"replies": [{"text": text, "model": text} for text in ("good", "red", "bad")], "ranks": [1, 2, 3]}
    votes[2] |= {"margin": 0.5}
    run(f"import {tiny.write_rows(Path('votes.jsonl'), votes)} --output comparisons.jsonl")

    run("run recipe.yaml --output finished")
    run("export finished/ppo --output exported/policy")
    run("export finished/reward --output exported/reward")
    run("sft recipe.yaml --output 4bit --quantize 4bit")
    run("export 4bit/sft --output exported/4bit")
    Path("scores.json").write_text(json.dumps(RewardModel("finished/reward")(["red", "map 3"], ["good", "tea bad"])))

    def step(self, *arguments, take_step=Optimizer.step):
        if self.taken["policy"] == 1:
            signal.raise_signal(signal.SIGTERM)
        return take_step(self, *arguments)

    Optimizer.step = step
    for stage in ("sft", "reward"):
        shutil.copytree(Path("finished", stage), Path("interrupted", stage))
    with suppress(SystemExit):
        run("ppo recipe.yaml --output interrupted")
    for path in [Path("votes.jsonl"), *Path().glob("*/report.html"), *Path().glob("**/.lock")]:
        path.unlink()


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ |= {"HF_HUB_CACHE": os.path.abspath("hub"), "HF_HUB_OFFLINE": "1"}
    store()
