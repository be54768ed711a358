"""Turns the value of --agent into an Agent. Every mistake in that value is reported here, before any network call."""

import shlex
from pathlib import Path

from workbench import catalog
from workbench.agents import interactive
from workbench.agents.endpoint import HOSTED_URLS, Endpoint, find_endpoint
from workbench.agents.model import ModelAgent
from workbench.agents.profiles import CommandProfile, ModelProfile, Prices, load_profile, load_profiles
from workbench.agents.protocol import Agent
from workbench.agents.stream import Api
from workbench.errors import REINSTALL, UserError
from workbench.text import publishable

LEFT_OUT = ".../"
"""The placeholder that a run's log holds in place of the folder of a file that an agent's command names."""


def make_agent(agent: str, *, base_url: str | None, variants: list[Path], timeout_s: float = 1200.0) -> Agent:
    if agent == "builtin":
        if base_url is not None:
            raise UserError("The built-in agent uses no server. With --base-url, give --agent openai:MODEL.")
        from workbench.agents.builtin import BuiltinAgent

        return BuiltinAgent(variants)

    paths = catalog.agent_profiles()
    profile = load_profile(paths[agent]) if agent in paths else _bare_profile(agent)
    if isinstance(profile, CommandProfile):
        if base_url is not None:
            raise UserError("A command finds its own server. Leave out --base-url, or give --agent openai:MODEL.")
        from workbench.agents.command import CommandAgent

        return CommandAgent(profile, timeout_s, _prices_by_model())
    endpoint = find_endpoint(profile, base_url)
    if agent not in paths:
        profile = _with_known_settings(profile, endpoint)
    return ModelAgent(profile, endpoint, _connect(profile, endpoint), timeout_s)


def publishable_name(agent: str) -> str:
    """Returns the value of --agent without the folders in a command's paths, which may contain user names."""
    if not agent.startswith("command:"):
        return agent
    words = _words(agent)
    cut = [LEFT_OUT + Path(word).name if word.startswith("/") else publishable(word, LEFT_OUT) for word in words]
    return agent if cut == words else f"command:{shlex.join(cut)}"


def _words(agent: str) -> list[str]:
    try:
        words = shlex.split(agent.removeprefix("command:"))
    except ValueError as error:
        raise UserError(f"The agent's command cannot be split into words: {error}. Quote it as for a shell.") from None
    if not words:
        raise UserError("The agent names no program. Write command:PROGRAM ARGUMENTS.")
    return words


def _bare_profile(agent: str) -> ModelProfile | CommandProfile:
    provider, colon, model = agent.partition(":")
    choices = ", ".join(["builtin", *catalog.agent_profiles(), "openai:MODEL", "anthropic:MODEL"]) + " or command:WORDS"
    if provider == "command" and colon:
        if any(word.startswith(LEFT_OUT) for word in _words(agent)):
            raise UserError(f"The log keeps no absolute path, and so has only {agent!r}. Give --agent again.")
        return CommandProfile(command=_words(agent))
    if provider == interactive.NAME:
        raise UserError(
            "This run is driven by `workbench start` and `workbench submit`. To hand it over, name an --agent."
        )
    if provider not in HOSTED_URLS:
        raise UserError(f"There is no agent named {agent!r}. Use {choices}.")
    if not model.strip():
        raise UserError(f"The agent {agent!r} names no model. Write {provider}:MODEL.")
    return ModelProfile.model_validate({"provider": provider, "model": model.strip()})


def _prices_by_model() -> dict[str, Prices]:
    profiles = load_profiles().values()
    return {each.model: each.prices for each in profiles if isinstance(each, ModelProfile) and each.prices}


def _with_known_settings(bare: ModelProfile, endpoint: Endpoint) -> ModelProfile:
    for known in load_profiles().values():
        if isinstance(known, ModelProfile) and (known.provider, known.model) == (bare.provider, bare.model):
            return known if endpoint.hosted else known.model_copy(update={"prices": None, "api": None})
    return bare


def _connect(profile: ModelProfile, endpoint: Endpoint) -> Api:
    # Each SDK takes seconds to import, and a machine that only runs the built-in agent may have neither.
    try:
        if profile.provider == "anthropic":
            from workbench.agents.anthropic_api import AnthropicApi

            return AnthropicApi(profile, endpoint)
        from workbench.agents.openai_api import OpenAiApi

        return OpenAiApi(profile, endpoint)
    except ImportError as error:
        raise UserError(f"The {profile.provider} SDK cannot be loaded: {error}. {REINSTALL}") from None
