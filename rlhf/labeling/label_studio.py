"""Write blind pairwise tasks for Label Studio. `rlhf import` reads their export without any flags."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlhf.atomic import replacing
from rlhf.console import say
from rlhf.data.formats.label_studio import RLHF_KEY
from rlhf.data.records import Candidates, Prompt, Reply
from rlhf.errors import UserError
from rlhf.labeling.pairs import MAX_PAIRS, NO_PAIRS, Pair, count_pairs, groups_of, make_pairs, turns

CUT_OFF = "\n\n[Cut off at the token limit]"
CONFIG = """\
<View>
  <Style>.htx-text { white-space: pre-wrap; overflow-wrap: anywhere; }</Style>
  <Text name="prompt" value="$prompt"/>
  <Header value="Click the better reply"/>
  <Pairwise name="preference" toName="reply1,reply2"/>
  <View style="display: grid; grid-template-columns: 1fr 1fr; gap: 1em;">
    <Text name="reply1" value="$reply1"/>
    <Text name="reply2" value="$reply2"/>
  </View>
</View>
"""


def config_path(output: Path) -> Path:
    """The path of the labelling XML for these tasks. Raises if `output` is not .json or another XML is in the way."""
    if output.suffix.lower() != ".json":
        raise UserError(f"{output}: Label Studio takes tasks as JSON, so give --output a name that ends in .json.")
    config = output.with_suffix(".xml")
    if config.is_file() and config.read_bytes() != CONFIG.encode():
        raise UserError(f"{config}: already exists, and the labelling XML would replace it. Choose another --output.")
    return config


def write_tasks(candidates: Iterable[Candidates], output: Path, seed: int) -> Path:
    """Write the tasks to `output` and the labelling XML beside it, and return the XML's path."""
    config = config_path(output)
    if not (groups := groups_of(candidates, seed)):
        raise UserError(NO_PAIRS)
    per_prompt = None
    if count_pairs(groups) > MAX_PAIRS:  # raising an error here would discard the sampled replies
        per_prompt = max(1, MAX_PAIRS // len(groups))
        say(f"The replies make {count_pairs(groups):,} pairs, so each prompt keeps {per_prompt:,}.", "yellow")
    pairs = make_pairs(groups, seed, per_prompt)
    sides = random.Random(f"sides {seed}")
    tasks = [_task(pair, flipped=sides.random() < 0.5) for pair in pairs]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        config.write_bytes(CONFIG.encode())
        with replacing(output) as draft:
            draft.write_text(json.dumps(tasks, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{output}: cannot write there ({error.strerror}). Choose another --output.") from error
    return config


def _task(pair: Pair, flipped: bool) -> dict[str, Any]:
    first, second = pair.shown(flipped)
    hidden: dict[str, Any] = {"prompt": pair.prompt, "models": [first.model, second.model]}
    if any(reply.fields or reply.cut_off for reply in (first, second)):
        hidden["replies"] = [r.stored_message if r.fields or r.cut_off else r.text for r in (first, second)]
    visible = {"prompt": _display(pair.prompt), "reply1": _marked(first), "reply2": _marked(second)}
    return {"data": {**visible, RLHF_KEY: hidden}}


def _marked(reply: Reply) -> str:
    """The import reads a cut-off reply from the hidden field, so this notice never becomes part of its text."""
    return reply.shown + CUT_OFF * reply.cut_off


def _display(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return prompt[0]["content"]
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in turns(prompt))
