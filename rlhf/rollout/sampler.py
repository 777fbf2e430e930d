"""Sampling replies from exactly the distribution that the trainers score: a temperature, and nothing else."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from rlhf.console import say_once
from rlhf.data.encoding import TokenSequence
from rlhf.data.parsing import ReplyParser
from rlhf.data.records import Prompt, Reply
from rlhf.engine.budget import SAMPLING
from rlhf.engine.cpu.prepacked import prepacked
from rlhf.engine.cpu.workers import run_concurrently
from rlhf.engine.decoder import Decoder, TokenSampler, schedule_for
from rlhf.engine.kv_cache import KVCache
from rlhf.engine.packing import even_micro_batches, pack
from rlhf.engine.policy import Policy
from rlhf.engine.self_check import matches_plain
from rlhf.models.layers import adapters_in
from rlhf.rollout.stock_samplers import OnToken, decode_by_generate, decode_retiring, decode_uncached

OURS, RETIRING, GENERATE = "the packed sampler", "the retiring sampler", "transformers' generate"
UNCACHED = "whole passes, since its cache gives other log-probabilities"
GAP_SCALE = 2.0  # nats, of which a sampler's log-probabilities may be off by the share that the precision allows


class Stream(IntEnum):
    """The second part of a key, after the seed. It keeps each purpose's draws apart from the others'."""

    TRAINING, VERDICT, SAMPLES, CHECKS, CHAT = range(5)


@dataclass(frozen=True)
class Drawn:
    sequence: TokenSequence  # the prompt and the reply, with its stop token if it has one
    log_probs: np.ndarray  # of the reply's tokens, as drawn
    finished: bool
    parser: ReplyParser = field(repr=False, compare=False)

    def reply(self, prompt: Prompt) -> Reply:
        """Its reasoning, answer and tool calls."""
        ids, start = self.sequence.ids.tolist(), int(self.sequence.output_positions[0]) + 1
        parsed = self.parser.parse(
            prompt, ids[:start], ids[start : len(ids) - self.finished], ids[-1] if self.finished else None
        )
        decoded = self.parser.tokenizer.decode(ids[start:], skip_special_tokens=True)
        return replace(parsed, cut_off=not self.finished, ids=tuple(ids[start:]), decoded=decoded)


@torch.no_grad()
def sample(
    policy: Policy,
    prompts: Sequence[list[int]],
    keys: Sequence[Sequence[int]],
    samples: int,
    max_new_tokens: int,
    temperature: float = 1.0,
    on_token: OnToken = None,
) -> list[Drawn]:
    """`samples` replies to each prompt in turn. A reply's luck depends only on its prompt's key and its number.

    `on_token` is shown each step's tokens.
    """
    longest = max(map(len, prompts), default=0)
    results: list[Drawn] = []
    with policy.unsharded():
        if prompts and not policy.sampler:
            policy.sampler = _best_sampler(policy)
        cached = longest + samples * max_new_tokens if policy.sampler == OURS else samples * (longest + max_new_tokens)
        while (start := len(results) // samples) < len(prompts):
            batch = prompts[start : start + max(1, policy.budget.cached_tokens() // cached)]
            chosen = slice(start, start + _alike_for_rope(policy, batch, max_new_tokens))
            rng = [np.random.default_rng([*key, n]) for key in keys[chosen] for n in range(samples)]
            uniforms = np.stack([each.random(max_new_tokens, np.float32) for each in rng])
            try:
                results += _batch(
                    policy,
                    SAMPLERS[policy.sampler or GENERATE],
                    prompts[chosen],
                    TokenSampler(uniforms, policy.dist.device, temperature),
                    on_token,
                )
                continue
            except RuntimeError as error:
                if not policy.budget.may_shrink(error) or len(prompts[chosen]) == 1:
                    raise
            policy.budget.shrink(cached * len(prompts[chosen]), SAMPLING)
    return results


def trainers_log_probs(policy: Policy, drawn: Sequence[Drawn], temperature: float) -> list[np.ndarray]:
    """The replies' log-probabilities by the pass that a reference takes too, so that their difference is the KL.

    The sampler's own have its rounding, which on average would count as KL. In fp32 there is none to speak of.
    """
    if policy.dist.dtype == torch.float32 and not policy.rope_boundary:
        return [each.log_probs for each in drawn]
    with policy.unsharded():
        rows = policy.map_sequences(
            lambda batch: policy.log_probs(batch, temperature), [d.sequence for d in drawn], alone=True
        )
    return [each[:, 0].cpu().numpy() for each in rows]


def rescored(policy: Policy, drawn: Sequence[Drawn], temperature: float) -> list[Drawn]:
    exact = trainers_log_probs(policy, drawn, temperature)
    return [replace(each, log_probs=log_probs) for each, log_probs in zip(drawn, exact, strict=True)]


def _best_sampler(policy: Policy) -> str:
    """The fastest whose log-probabilities, as rows finish at different steps, are those of a whole pass."""
    prompts, rng = [ids.tolist() for ids in policy.probe_ids()], np.random.default_rng(0).random((6, 5), np.float32)
    own = policy.stop_ids, policy.cuda_graphs
    policy.stop_ids, policy.cuda_graphs = list(range(0, policy.shape.vocab_size, 4)), False

    def holds(name: str) -> bool:
        expected = torch.ones(rng.size, device=policy.dist.device)

        def as_drawn() -> list[Tensor]:
            drawn = _batch(policy, SAMPLERS[name], prompts, TokenSampler(rng, policy.dist.device, 1.0), None)
            whole = policy.log_probs([each.sequence for each in drawn])[:, 0]
            gaps = torch.as_tensor(np.concatenate([each.log_probs for each in drawn]), device=whole.device) - whole
            return [expected + torch.nn.functional.pad(gaps, (0, rng.size - len(gaps))) / GAP_SCALE]

        return matches_plain(as_drawn, [expected], policy.dist.dtype, f"{policy.core.name_or_path} runs without {name}")

    try:
        name = OURS if policy.packed and policy.chunks_logits and holds(OURS) else None
        name = name or next(filter(holds, (RETIRING, GENERATE)), UNCACHED)
    finally:
        policy.stop_ids, policy.cuda_graphs = own
    say_once(f"The {policy.core.config.model_type} policy samples with {name}.")
    return name


def _alike_for_rope(policy: Policy, prompts: Sequence[list[int]], steps: int) -> int:
    """How many of the first prompts can be decoded together. One that may cross LongRoPE's limit goes alone."""
    if not (boundary := policy.rope_boundary):
        return len(prompts)
    sides = [(len(prompt) > boundary) - (len(prompt) + steps - 1 <= boundary) for prompt in prompts]
    return len(list(takewhile(sides[0].__eq__, sides))) if sides[0] else 1


def _batch(
    policy: Policy, decode: Callable, prompts: Sequence[list[int]], draws: TokenSampler, on_token: OnToken
) -> list[Drawn]:
    samples = len(draws.tokens) // len(prompts)
    attention = nullcontext() if decode in (_decode, decode_uncached) else policy.stock_attention_restored()
    with policy.dist.autocast(), adapters_in(policy.core, policy.dist.dtype), attention:
        decode(policy, prompts, samples, draws, on_token)
    drawn = enumerate(zip(draws.tokens.tolist(), draws.log_probs.cpu().numpy(), strict=True))
    return [_sample_of(policy, prompts[row // samples], tokens, log_probs) for row, (tokens, log_probs) in drawn]


def _decode(policy: Policy, prompts: Sequence[list[int]], samples: int, draws: TokenSampler, on_token: OnToken) -> None:
    # Inference mode makes each small operation quicker, but in it autocast would cast fp32 weights at every step.
    with torch.inference_mode(policy.core.dtype == policy.dist.dtype), torch.no_grad():
        cache = KVCache(policy.tensor([len(prompt) for prompt in prompts]), samples)
        decoder = Decoder(policy, cache, _prefill(policy, prompts, cache).repeat_interleave(samples, 0), draws)
        with prepacked(policy.core.base_model, policy.dist.dtype, len(prompts) * samples, draws.steps):
            decoder.run(schedule_for(policy.dist.device), on_token)


def _prefill(policy: Policy, prompts: Sequence[list[int]], cache: KVCache) -> Tensor:
    """Run each prompt once, into the cache; return the hidden states at their last tokens."""
    arrays, longest = [np.array(prompt) for prompt in prompts], max(map(len, prompts))

    def fill(batch: list[int]) -> Tensor:
        layout = pack([arrays[at] for at in batch], policy.shares_prefixes)
        places = policy.tensor(np.stack([np.pad(path, (0, longest - len(path)), "edge") for path in layout.paths]))
        attend = cache.filling(policy.attend_over(layout), slice(batch[0], batch[-1] + 1), places)
        with policy.dist.autocast():
            return policy.run_row(policy.tensor(layout.ids), policy.tensor(layout.positions), attend)[places[:, -1]]

    batches = even_micro_batches(
        [[array] for array in arrays], policy.budget.tokens(chunked=True), True, policy.workers
    )
    return torch.cat(run_concurrently(policy.workers, fill, batches))


SAMPLERS = {OURS: _decode, RETIRING: decode_retiring, GENERATE: decode_by_generate, UNCACHED: decode_uncached}


def _sample_of(policy: Policy, prompt: list[int], tokens: list[int], log_probs: np.ndarray) -> Drawn:
    stops = set(policy.stop_ids)
    words = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
    reply = tokens[: words + 1]
    return Drawn(
        TokenSequence.of_completion(prompt, reply), log_probs[: len(reply)], words < len(tokens), policy.encoder.parser
    )
