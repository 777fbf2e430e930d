"""When a request to an endpoint is sent again."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from requests import Response
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from rlhf.console import say_once

RATE_LIMITED = 429
FIRST_WAIT, LONGEST_WAIT, PATIENCE = 0.5, 30, 300  # seconds; most quotas are by the minute


class FaultRetry(Retry):
    """For time-outs and servers' errors. A rate limit is left to `RateLimits`."""

    RETRY_AFTER_STATUS_CODES = frozenset({503})

    def parse_retry_after(self, retry_after: str) -> float:
        """urllib3 takes whole seconds or a date, and fails the request over anything else, such as 0.5."""
        with suppress(ValueError):
            return min(seconds, self.retry_after_max) if 0 < (seconds := float(retry_after)) < math.inf else 0
        with suppress(InvalidHeader):
            return super().parse_retry_after(retry_after)
        return 0


class RateLimits:
    """Waits them out. Requests compete for one quota, so one gives up only when none has got through for a while."""

    def __init__(self) -> None:
        self.cancelled = False
        self._passed = 0  # responses that were not rate limits
        self._gave_up_at: int | None = None  # `_passed` at the time; nothing waits again until it grows

    def sent(self, send: Callable[[], Response]) -> Response:
        """The first response that is not a rate limit, or the last one that was."""
        backoff, waited, passed = FIRST_WAIT, 0.0, self._passed
        while (response := send()).status_code == RATE_LIMITED:
            if passed != self._passed:
                waited, passed = 0.0, self._passed
            wait = max(backoff, FaultRetry().parse_retry_after(response.headers.get("Retry-After", "")))
            # OpenAI gives the same status to an account that has no credit, which no wait mends.
            if waited + wait > PATIENCE or self._gave_up_at == passed or "insufficient_quota" in response.text:
                self._gave_up_at = passed
                return response
            say_once("The judge's endpoint is limiting the rate of requests; waiting for it.")
            for second in range(math.ceil(wait)):  # a second at a time, since Ctrl-C does not wake a worker thread
                time.sleep(min(1, wait - second))
                if self.cancelled:
                    return response
            backoff, waited = min(2 * backoff, LONGEST_WAIT), waited + wait
        self._passed += 1
        return response
