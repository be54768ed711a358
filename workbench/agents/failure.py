"""Classifies a failed API request: whether to retry, after how long, and what to tell the user."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from workbench.agents.endpoint import NO_KEY, Endpoint
from workbench.text import one_line, without_secrets

# An error inside a stream arrives under HTTP 200, so its type or code has to stand in for the status.
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "bio_policy": 400,
    "misalignment_policy_violation": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
_NO_CREDIT = re.compile(r"insufficient_quota|billing_error|billing_hard_limit|credit balance|API usage limits", re.I)
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long|max.model.len", re.I)
_NO_TOOLS = re.compile(r"\btools?\b|tool[ _-](choice|call|use)|function.call", re.I)
_STATED_WAIT = re.compile(r"(?:retry|try again)(?:.?delay| in| after)\W{1,5}((?:\d+(?:\.\d+)? ?[a-z]+ ?){1,3})", re.I)
_UNITS_S = {"ms": 0.001, "mil": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hou": 3600}
# Providers quote a rejected key with its middle starred out.
_QUOTED_KEY = re.compile(r"\bsk-[\w*.-]+")


class ApiFailure(Exception):
    """One failed request, in terms that are the same for every provider."""

    def __init__(self, message: str, status: int | None = None, codes: str = "", wait_s: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.codes = codes
        self.wait_s = wait_s

    @classmethod
    def from_body(cls, body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> "ApiFailure":
        """Reads an error in the layout of OpenAI, Anthropic, llama.cpp, vLLM or FastAPI."""
        stated_s = _stated_wait_s(str(body))
        body = body[0] if isinstance(body, list) and body else body  # Gemini puts its error in a list.
        if isinstance(body, dict):
            body = body.get("error") or body
        fields = body if isinstance(body, dict) else {"message": body}
        message = str(fields.get("message") or fields.get("detail") or body or "no explanation")
        codes = [str(fields[name]) for name in ("code", "type", "param") if fields.get(name)]
        if status != 200:
            wait_s = _retry_after_s(headers or {})
            return cls(message, status, " ".join(codes), stated_s if wait_s is None else wait_s)
        statuses = [int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF_CODE.get(code) for code in codes]
        return cls(message, next(filter(None, statuses), None), " ".join(codes), stated_s)

    @classmethod
    def from_connection(cls, error: Exception) -> "ApiFailure":
        return cls(f"the connection failed: {str(error.__cause__ or '') or error}")

    def rejects(self, parameter: str) -> bool:
        return self.status in (400, 422) and parameter in f"{self.codes} {self.message}"

    @property
    def rejects_tools(self) -> bool:
        return self.status in (400, 404, 422, 500, 501) and bool(_NO_TOOLS.search(f"{self.codes} {self.message}"))

    @property
    def rejects_the_content(self) -> bool:
        """Whether the server refuses what this request holds, so that a new conversation may succeed."""
        return self.status in (400, 413, 422) or bool(_TOO_LONG.search(self.message))

    def describe(self, endpoint: Endpoint) -> str:
        """Returns the server's error message on one line, with API keys redacted."""
        message = self.message
        if len(endpoint.key) >= 4:  # A short dummy key such as "x" would redact parts of ordinary words.
            message = message.replace(endpoint.key, "<key>")
        message = one_line(_QUOTED_KEY.sub("<key>", without_secrets(message)), 300).rstrip(".")
        return f"HTTP {self.status}: {message}" if self.status else message

    def lasting_cause(self, model: str, endpoint: Endpoint) -> tuple[str, str] | None:
        """Returns the cause and the next step for a permanent failure, or None if a retry may succeed."""
        text = f"{self.codes} {self.message}"
        if self.status == 401:
            if endpoint.key == NO_KEY:
                return "wants a key", f"Put it in {endpoint.key_variable}"
            return "refused the key", f"Check {endpoint.key_variable}"
        if self.status == 402 or _NO_CREDIT.search(text):
            return "says that the account's quota is used up", "Add credit or raise the limit"
        if self.status == 413 or _TOO_LONG.search(text):
            return (
                f"says that the request is too long for {model}",
                "Use a longer context, or lower max_output_tokens in a profile",
            )
        if self.status == 404 or "model_not_found" in text:
            if endpoint.hosted:
                return f"does not know the model {model}", "Check the model's name"
            return f"has no model {model} at this URL", "Check the name and the base URL, which usually ends in /v1"
        if self.status == 403:
            return f"denied access to {model}", f"Check what the key in {endpoint.key_variable} may use"
        if self.status is not None and self.status < 500 and self.status not in (408, 409, 429):
            return "rejected the request", "Check the model's name, its profile and the base URL"
        return None


def _stated_wait_s(body: str) -> float | None:
    """Reads a delay from an error's text, as in "try again in 1m26.4s" or Gemini's `"retryDelay": "34s"`."""
    parts = re.findall(r"([\d.]+) ?([a-z]{1,3})", found[1].lower()) if (found := _STATED_WAIT.search(body)) else []
    return sum(float(number) * _UNITS_S.get(unit, 0) for number, unit in parts) or None


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            wait_s = float(headers.get(name, "")) * unit_s
        except ValueError:
            continue
        if math.isfinite(wait_s) and wait_s >= 0:
            return wait_s
    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
