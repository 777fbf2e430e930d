"""The sampler's keys and values: each prompt's once, shared by its samples, and each reply's beside them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.engine.attention import Attend, Variant, attention_weights, bias_of


class KVCache:
    """Sample k of prompt p has slot p * K + k. A prompt leaves the cache some time after its last sample."""

    def __init__(self, lengths: Tensor, samples: int) -> None:
        self.lengths, self.samples = lengths, samples  # [P]
        self.slots = torch.arange(len(lengths) * samples, device=lengths.device)  # of the live samples
        self.place = self.slots // samples, self.slots % samples
        self.step = lengths.new_full((1,), -1)  # the reply token being fed
        self.room = 0  # T
        self.prompts: dict[int, Tensor] = {}  # layer: [2, P, H, L, D]
        self.replies: dict[int, Tensor] = {}  # layer: [2, P, H, K, T, D]
        self._biases: dict[int | None, Tensor] = {}

    def filling(self, attend: Attend, prompts: slice, places: Tensor) -> Attend:
        """`attend`, keeping the keys and values of these prompts, which are at `places` [prompts, L] in the row."""

        def keep(layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
            if layer not in self.prompts:
                count, (heads, _, size) = len(self.lengths), key.shape
                self.replies[layer] = key.new_zeros(2, count, heads, self.samples, 0, size)
                self.prompts.setdefault(layer, key.new_empty(2, count, heads, places.shape[1], size))  # lanes race here
            self.prompts[layer][:, prompts] = torch.stack([key, value])[:, :, places].transpose(1, 2)
            return attend(layer, query, key, value, variant)

        return keep

    def advance(self) -> Tensor:
        """Move on to the next token, and return its positions."""
        self.step += 1
        self._biases.clear()
        return self.lengths[self.place[0]] + self.step

    def grow(self, room: int) -> None:
        for layer, kept in self.replies.items():
            self.replies[layer] = pad(kept, (0, 0, 0, room - self.room))
        self.room = room

    def retire(self, live: Tensor) -> None:
        """Keep these of the live samples."""
        self.slots = self.slots[live]
        prompts, renumbered = (self.slots // self.samples).unique(return_inverse=True)
        if len(prompts) <= 0.75 * len(self.lengths):  # worth a copy
            self.slots, self.lengths = renumbered * self.samples + self.slots % self.samples, self.lengths[prompts]
            longest = int(self.lengths.max())
            for layer in self.prompts:
                self.prompts[layer] = self.prompts[layer][:, :, :, :longest].index_select(1, prompts)
                self.replies[layer] = self.replies[layer].index_select(1, prompts)
        self.place = self.slots // self.samples, self.slots % self.samples

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """One token of each live sample, over its prompt and its reply so far."""
        (prompt_keys, prompt_values), replies = self.prompts[layer], self.replies[layer]
        count, heads, length, size = prompt_keys.shape
        prompt, sample = self.place
        replies[:, prompt, :, sample, self.step] = torch.stack([key, value]).permute(2, 0, 1, 3)
        queries = query.new_zeros(count, heads, self.samples, len(query) // heads, size)  # [P, H, K, G, D]
        queries[prompt, :, sample] = query.transpose(0, 1).unflatten(1, (heads, -1))
        on_prompt = (queries.flatten(2, 3) @ prompt_keys.mT).unflatten(2, (self.samples, -1))
        scores = torch.cat([on_prompt, queries @ replies[0].mT], -1)  # [P, H, K, G, L + T]
        if (window := variant.window) not in self._biases:
            self._biases[window] = bias_of(self._visible(length, replies.shape[4], window), scores.dtype)
        weights = attention_weights(scores, self._biases[window], variant, (heads, 1, -1, 1))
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
