"""A conversation with a model, whose replies are streamed as they are sampled."""

from collections.abc import Callable

from torch import Tensor

from rlhf.data.encoding import EncodedPrompt
from rlhf.data.messages import answered, trimmed
from rlhf.data.parsing import decode_after
from rlhf.data.records import Message, Prompt
from rlhf.errors import UserError
from rlhf.rollout.episode import Episode
from rlhf.rollout.policies import PolicySet
from rlhf.rollout.sampler import SamplingParams, Stream, sample_episodes


class Conversation:
    """One model's side of it. A model that continues raw text has no turns to remember."""

    def __init__(self, policies: PolicySet, number: int) -> None:
        self.policies, self.name, self.sampler = policies, policies.names[number], policies.load(number, policies.chat)
        self.messages: list[Message] = []
        self.replies = 0  # never reset, so that a repeated question gets new random numbers

    def reply(self, text: str, show: Callable[[str], None]) -> Episode:
        """`show` gets the reply so far, each time that it grows by whole characters."""
        policies, policy, tokens = self.policies, self.sampler.policy, []
        prompt: Prompt = [*self.messages, {"role": "user", "content": text}] if policies.chat else text
        ids, _ = policy.encoder.fit_prompt(prompt, policies.max_new_tokens)
        if ids is None:
            raise UserError("that leaves no room for a reply; shorten it, or lower --max-new-tokens.")

        def on_token(sampled: Tensor) -> None:
            if (token := int(sampled)) not in policy.stop_ids:
                tokens.append(token)
                so_far = decode_after(policy.encoder.tokenizer, ids, tokens).rstrip("\ufffd")
                show(trimmed(so_far, prompt))

        self.replies += 1
        prompts = {self.replies: EncodedPrompt(prompt, ids, {})}
        params = SamplingParams(policies.max_new_tokens, policies.temperature, on_token=on_token)
        (episode,) = sample_episodes(self.sampler, prompts, (policies.seed, Stream.CHAT), params)
        if not isinstance(prompt, str):
            self.messages = answered(prompt, episode.reply)
        return episode
