"""The sampler's KV cache. A prompt's keys and values are stored once and shared by all of its samples."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.engine.attention import Attend, AttentionOptions, attention_weights, mask_to_bias


class KVCache:
    """Sample k of prompt p has slot p * K + k. Prompts whose samples have all finished are evicted in batches."""

    def __init__(self, lengths: Tensor, samples: int) -> None:
        self.lengths, self.samples = lengths, samples  # [P]
        self.slots = torch.arange(len(lengths) * samples, device=lengths.device)  # of the unfinished samples
        self.prompt_and_sample = self.slots // samples, self.slots % samples
        self.step = lengths.new_full((1,), -1)  # the index of the reply token being fed to the model
        self.capacity = 0  # T, the reply tokens allocated so far
        self.prompts: dict[int, Tensor] = {}  # layer: [2, P, H, L, D]
        self.replies: dict[int, Tensor] = {}  # layer: [2, P, H, K, T, D]
        self._biases: dict[int | None, Tensor] = {}

    def prefill_attention(self, attend: Attend, prompts: slice, row_indices: Tensor) -> Attend:
        """Wrap `attend` for the prefill, to cache these prompts. `row_indices` [prompts, L] locates them."""

        def caching_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            if layer not in self.prompts:
                count, (heads, _, size) = len(self.lengths), key.shape
                self.replies[layer] = key.new_zeros(2, count, heads, self.samples, 0, size)
                # setdefault, because two CPU workers can get here at once.
                self.prompts.setdefault(layer, key.new_empty(2, count, heads, row_indices.shape[1], size))
            self.prompts[layer][:, prompts] = torch.stack([key, value])[:, :, row_indices].transpose(1, 2)
            return attend(layer, query, key, value, options)

        return caching_attend

    def advance(self) -> Tensor:
        """Move on to the next token, and return its position id for each unfinished sample."""
        self.step += 1
        self._biases.clear()
        return self.lengths[self.prompt_and_sample[0]] + self.step

    def grow(self, room: int) -> None:
        for layer, cached in self.replies.items():
            self.replies[layer] = pad(cached, (0, 0, 0, room - self.capacity))
        self.capacity = room

    def retire(self, live: Tensor) -> None:
        """Drop the finished samples. `live` indexes those that remain."""
        self.slots = self.slots[live]
        prompts, renumbered = (self.slots // self.samples).unique(return_inverse=True)
        if len(prompts) <= 0.75 * len(self.lengths):  # compacting copies the cache, so wait until it frees enough
            self.slots, self.lengths = renumbered * self.samples + self.slots % self.samples, self.lengths[prompts]
            longest = int(self.lengths.max())
            for layer in self.prompts:
                self.prompts[layer] = self.prompts[layer][:, :, :, :longest].index_select(1, prompts)
                self.replies[layer] = self.replies[layer].index_select(1, prompts)
        self.prompt_and_sample = self.slots // self.samples, self.slots % self.samples

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """One decode step: each unfinished sample's new token attends to its prompt and its reply so far."""
        (prompt_keys, prompt_values), replies = self.prompts[layer], self.replies[layer]
        count, heads, length, size = prompt_keys.shape
        prompt, sample = self.prompt_and_sample
        replies[:, prompt, :, sample, self.step] = torch.stack([key, value]).permute(2, 0, 1, 3)
        queries = query.new_zeros(count, heads, self.samples, len(query) // heads, size)  # [P, H, K, G, D]
        queries[prompt, :, sample] = query.transpose(0, 1).unflatten(1, (heads, -1))
        prompt_scores = (queries.flatten(2, 3) @ prompt_keys.mT).unflatten(2, (self.samples, -1))
        scores = torch.cat([prompt_scores, queries @ replies[0].mT], -1)  # [P, H, K, G, L + T]
        if (window := options.window) not in self._biases:
            self._biases[window] = mask_to_bias(self._visible(length, replies.shape[4], window), scores.dtype)
        weights = attention_weights(scores, self._biases[window], options, (heads, 1, -1, 1))
        output = weights[..., length:].contiguous() @ replies[1]
        output += (weights[..., :length].contiguous().flatten(2, 3) @ prompt_values).view_as(output)
        return output[prompt, :, sample].flatten(1, 2)

    def _visible(self, prompt_length: int, reply_length: int, window: int | None) -> Tensor:
        lengths = self.lengths[:, None]
        in_prompt, in_reply = (torch.arange(size, device=lengths.device) for size in (prompt_length, reply_length))
        visible = torch.cat([in_prompt < lengths, (in_reply <= self.step).expand(len(lengths), -1)], 1)
        if window:
            positions = torch.cat([in_prompt.expand(len(lengths), -1), lengths + in_reply], 1)
            visible &= lengths + self.step - positions < window
        return visible[:, None, None, None]
