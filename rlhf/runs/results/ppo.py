"""What a PPO run achieved, and what its guard did."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlhf.runs.results.policy import PolicyResult


@dataclass(frozen=True, kw_only=True)
class PPOResult(PolicyResult):
    title = "PPO"

    pretrain_perplexity_before: float | None = None  # on the held-out part of pretrain_data
    pretrain_perplexity_after: float | None = None
    guard: dict[str, Any] | None = None  # iterations, planned, stopped, ill_since, symptoms, kept, gained
    cautions: list[str] = field(default_factory=list)

    @property
    def unchanged(self) -> bool:
        """Whether the guard returned the starting model."""
        return bool(self.guard and not self.guard["kept"])

    def findings(self) -> list[str]:
        lines = [self._headline()]
        if self.prompts and not self.unchanged:
            lines += [*self._wins(), *self._costs()]
        if self.pretrain_perplexity_after is not None and not self.unchanged:
            before, after = self.pretrain_perplexity_before, self.pretrain_perplexity_after
            lines.append(f"Perplexity on held-out pretrain_data went from {before:.1f} to {after:.1f}.")
        return [*lines, *self._guarding(), *self.cautions]

    def _headline(self) -> str:
        if self.unchanged:
            return "No healthy checkpoint beat the starting model, so the stage's model is that model, unchanged."
        if not self.prompts:
            return "No prompt was held out, so there is no verdict. Add prompts or set eval_data."
        then = " It is an early checkpoint of a run that then went wrong." * bool(self.guard and self.guard["symptoms"])
        return super()._headline() + then

    def _guarding(self) -> Iterator[str]:
        if not (guard := self.guard):
            return
        if symptoms := guard["symptoms"]:
            ended = "stopped the run" if guard["stopped"] else "found the policy unhealthy"
            yield (
                f"The guard {ended} at iteration {guard['iterations']} of {guard['planned']}: "
                f"{'; '.join(symptoms.values())}."
            )
        if guard["kept"]:
            yield f"The model is the best healthy checkpoint, from iteration {guard['kept']} of {guard['iterations']}."
            if not guard["gained"] and self.verdict != "better":
                yield "No checkpoint clearly beat the starting model. More iterations or a better reward may help."
        if symptoms:
            yield (
                "What helps: a reward that does not pay for this, a higher kl.coefficient or a lower learning_rate. "
                f"If the change is what you want, set {', '.join(f'ppo.guard.{limit}' for limit in symptoms)}."
            )
