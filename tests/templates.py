"""The real chat templates that trl ships, each on a small tokenizer that has the template's markers as tokens."""

import functools
import re
from pathlib import Path

import transformers
import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from rlhf.data.encoding import Encoder
from rlhf.models.tokenizers import with_string_content
from tests import tiny

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKERS = (
    r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|</?s>|<(?:start|end)_of_\w+>|</?assistant>"
)
TAGS = r"</?(?:think|tool_call|tool_response)>"  # added tokens, but not special ones
BUILT = ["<|user|>", "<|assistant|>", "<|system|>"]  # by joining strings, in Phi's


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def _vocabulary():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    bpe.train_from_iterator([*tiny.WORDS, " ".join(tiny.WORDS), "user", "assistant", "It is four.", "\n\n"], trainer)
    return bpe.to_str()


def tokenizer(name):
    template, bpe = source(name), Tokenizer.from_str(_vocabulary())
    bpe.add_special_tokens(["<bos>", "<eos>", *sorted({*re.findall(MARKERS, template), *BUILT})])
    bpe.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(re.findall(TAGS, template)))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def encoder(name):
    words = tokenizer(name)
    words.chat_template = with_string_content(name, words, words.chat_template)
    return Encoder(words, 1 << 14)


def marked(encoder, sequence):
    """A sequence's text, with «...» around the tokens that get loss."""
    loss, text = set((sequence.output_positions + 1).tolist()), []
    for at, token in enumerate(sequence.ids.tolist()):
        if not text or (at in loss) != (at - 1 in loss):
            text.append([])
        text[-1].append(token)
    return "".join(
        f"«{encoder.tokenizer.decode(ids)}»" if n % 2 else encoder.tokenizer.decode(ids) for n, ids in enumerate(text)
    )
