"""A language model behind an OpenAI-compatible endpoint as the judge.

The key goes to that one address, in a header. No message holds it, nor any part of the URL but the host.
"""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter

from rlhf.config import SharedConfig
from rlhf.console import progress, say
from rlhf.data.io.text_or_file import text_or_file
from rlhf.data.records import Prompt
from rlhf.errors import UserError
from rlhf.rewards.config import MODEL_KEY, RUBRIC_KEY, Reward
from rlhf.rewards.pairwise import Answer, PairwiseScorer, Question
from rlhf.rewards.retries import RATE_LIMITED, FaultRetry, RateLimits

HOW_TO_ANSWER = "Give your reason in a sentence or two. End with [[A]] or [[B]] for the better reply, or with [[tie]]."
SHARES = {"a": 1.0, "b": 0.0, "tie": 0.5}
TRANSIENT_ERRORS = (408, 409, 500, 502, 503, 504, 529)
KEY_ENV = "`key_env` (--judge-key-env)"
BACKOFF, MAX_WAIT = 0.5, 60  # seconds
OUTAGE = 20  # requests in a row that run out of retries, after which no more are sent


class Unanswered(Exception):
    """Why a request got no answer, in words that are safe to show."""


class Declined(Unanswered):
    """The server is up, and will not take this one question: it may be too long, or filtered."""


def parse_answer(text: str) -> Answer:
    """The last marked verdict, since the reasoning before it may quote others; or a bare one."""
    text = text.lower().rpartition("</think>")[2]
    marked = re.findall(r"\[\[\s*(a|b|tie)\s*\]\]", text)
    bare = re.findall(r"\A\W*(?:reply\s+)?(a|b|tie)\W*\Z", text)
    return SHARES[found[-1]] if (found := marked or bare) else "unparsable"


class EndpointJudge(PairwiseScorer):
    kind = "language model"

    def __init__(self, config: Reward) -> None:
        try:
            parts = urlsplit(str(config.endpoint))
        except ValueError:
            raise UserError("the judge's URL is malformed; it should look like https://HOST/v1.") from None
        if not config.endpoint_model:
            raise UserError(f"name the model that {parts.hostname} is to judge with, as {MODEL_KEY}.")
        self.name, self.config, self.host = config.endpoint_model, config, parts.hostname
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = parts._replace(path=f"{path}/chat/completions").geturl()
        at_openai = (parts.scheme, parts.hostname) == ("https", "api.openai.com")
        self._key = _key_in(config.key_env or ("OPENAI_API_KEY" if at_openai else None))
        self._secrets = [each for each in (self._key, parts.password, *re.findall("=([^&]{8,})", parts.query)) if each]
        retry = FaultRetry(
            config.retries,
            allowed_methods=None,
            status_forcelist=TRANSIENT_ERRORS,
            backoff_factor=BACKOFF,
            retry_after_max=MAX_WAIT,
            raise_on_status=False,
        )
        self._session = requests.Session()
        self._session.mount(f"{parts.scheme}://", HTTPAdapter(pool_maxsize=config.requests, max_retries=retry))
        self._failures_in_a_row, self._last_failure = 0, ""
        self._rubric = text_or_file(config.rubric, RUBRIC_KEY)
        self._temperature, self._limits = config.temperature, RateLimits()

    def fingerprint(self) -> list[Any]:
        """Without the address, which may hold a secret, and may change while the model does not."""
        return [self.name, self._rubric, self.config.temperature]

    def try_out(self, prompt: Prompt, columns: Mapping[str, Any]) -> None:
        question = Question("One, two,", " three.", " seven.")
        try:
            try:
                self._ask(question)
            except Declined as reason:
                # Reasoning models take only their own temperature. One that the user chose is never dropped.
                if self._temperature != Reward.temperature or "temperature" not in str(reason).lower():
                    raise
                self._temperature = None
                self._ask(question)
                say(f"{self.name} refuses a temperature of 0, so it gets none; its verdicts may vary.", "yellow")
        except Unanswered as reason:
            raise UserError(f"the judge at {self.host} does not answer: {reason}") from None

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        answers, pool = [], ThreadPoolExecutor(self.config.requests)
        try:
            with progress(self.name, len(questions)) as advance:
                for answer in pool.map(self._answer_one, questions):
                    answers.append(answer)
                    advance("")
        finally:
            self._limits.cancelled = len(answers) < len(questions)
            pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, nothing more is paid for
        if self._last_failure:
            say(f"Some requests to {self.host} failed, the last with: {self._last_failure}", "yellow")
        return answers

    def _answer_one(self, question: Question) -> Answer:
        if self._failures_in_a_row >= OUTAGE:
            return "failed"
        try:
            text = self._ask(question)
        except Unanswered as reason:
            self._failures_in_a_row += not isinstance(reason, Declined)
            self._last_failure = str(reason)
            return "failed"
        self._failures_in_a_row = 0
        return parse_answer(text)

    def _ask(self, question: Question) -> str:
        body: dict[str, Any] = {"model": self.name, "messages": question.messages(self._rubric, HOW_TO_ANSWER)}
        if self._temperature is not None:
            body["temperature"] = self._temperature
        signed, timeout = self._signed if self._key else None, self.config.timeout
        send = partial(self._session.post, self._url, json=body, auth=signed, timeout=timeout, allow_redirects=False)
        try:
            response = self._limits.sent(send) if self.config.retries else send()
        except requests.RequestException as error:  # whose own text has the URL
            raise Unanswered(f"{type(error).__name__}. Check the URL, and that the server is up.") from None
        if response.status_code in (401, 403):  # whose body may quote part of the key
            raise Unanswered(f"HTTP {response.status_code}. Name the variable that holds its key with {KEY_ENV}.")
        try:
            choice = response.json()["choices"][0]
            content = str(choice["message"]["content"])
            return "" if choice.get("finish_reason") == "length" else content  # a mark in it is not yet the verdict
        except (ValueError, LookupError, TypeError):
            text = response.text
            for secret in self._secrets:
                text = text.replace(secret, "...")
            fault = Unanswered if response.status_code in (*TRANSIENT_ERRORS, RATE_LIMITED) else Declined
            raise fault(f"HTTP {response.status_code}: {' '.join(text.split())[:300]}") from None

    def _signed(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._key}"
        return request


def from_spec(reward: Reward, config: SharedConfig) -> EndpointJudge:
    options = ("endpoint_model", "rubric", "key_env", "temperature", "requests", "timeout", "retries")
    reward.check_uses_only("an endpoint", *options)
    return EndpointJudge(reward)


def _key_in(variable: str | None) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (key and key.isascii() and key.isprintable()):
        # The name is not repeated: it may be the key itself, typed in the wrong place.
        raise UserError(
            f"the judge's key is missing. {KEY_ENV} names the variable that holds it, by default OPENAI_API_KEY."
        )
    return key
