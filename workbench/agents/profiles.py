"""Loads agent profiles, the TOML files in agents/ that say which model or program to use and what it costs."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from workbench import catalog
from workbench.agents.clients import Output
from workbench.errors import UserError
from workbench.records import Record, Usage
from workbench.text import one_line, read_source

Provider = Literal["openai", "anthropic"]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]

DEFAULT_OUTPUT_TOKENS = 32_000


class Prices(Record):
    """Prices in US dollars per million tokens. Cached input with no price of its own costs the same as other input."""

    model_config = ConfigDict(extra="forbid", strict=True)

    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None

    def cost_usd(self, usage: Usage) -> float:
        uncached = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
        return (
            uncached * self.input
            + usage.cache_read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


class ModelProfile(Record):
    model_config = ConfigDict(extra="forbid", strict=True)

    provider: Provider
    model: str = Field(min_length=1)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    max_output_tokens: int | None = Field(default=None, gt=0)
    """The limit on the tokens of one reply, including its reasoning tokens."""
    api: Literal["responses", "chat"] | None = None
    """Which OpenAI API to call. The default is Responses for the hosted service and Chat Completions elsewhere."""
    tools: bool = True
    """Whether the model is offered tools. A server that refuses them is noticed without this."""
    prices: Prices | None = None

    @property
    def about(self) -> str:
        return f"{self.provider}:{self.model}"

    @property
    def key_variable(self) -> str:
        """The environment variable that holds the key for the provider's own service."""
        return f"{self.provider.upper()}_API_KEY"

    @model_validator(mode="after")
    def _suits_the_provider(self) -> Self:
        if self.provider == "anthropic" and self.api:
            raise ValueError("api applies only to the provider openai")
        if self.provider == "anthropic" and self.reasoning_effort in ("none", "minimal"):
            raise ValueError("Anthropic's lowest reasoning_effort is low")
        return self


class CommandProfile(Record):
    model_config = ConfigDict(extra="forbid", strict=True)

    provider: Literal["command"] = "command"
    command: list[str] = Field(min_length=1)
    output: Output = "text"
    description: str | None = None
    fallback_keys: list[str] = []
    """Environment variables that the program gets only if it cannot log in without them."""
    prices: Prices | None = None

    @property
    def about(self) -> str:
        return self.description or f"command:{self.command[0]}"


def load_profiles() -> dict[str, ModelProfile | CommandProfile]:
    """Returns every agent profile by name, including those in the working directory."""
    return {name: load_profile(path) for name, path in catalog.agent_profiles().items()}


def load_profile(path: Path) -> ModelProfile | CommandProfile:
    try:
        data = tomllib.loads(read_source(path, "TOML"))
        kind = CommandProfile if data.get("provider") == "command" else ModelProfile
        return kind.model_validate(data)
    except tomllib.TOMLDecodeError as error:
        cause = f"is not valid TOML: {error}"
    except ValidationError as error:
        cause = f"is not valid: {_mistakes(error, kind)}"
    raise UserError(f"The agent profile {path} {cause}. Fix the file; docs/agents.md describes its keys.")


def _mistakes(error: ValidationError, kind: type[Record]) -> str:
    mistakes = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            known = Prices.model_fields if len(detail["loc"]) > 1 else kind.model_fields
            mistakes.append(f"unknown key {key} (known: {', '.join(known)})")
        else:
            mistakes.append(f"{key}: {detail['msg']}" if key else detail["msg"].removeprefix("Value error, "))
    return one_line("; ".join(mistakes), 400)
