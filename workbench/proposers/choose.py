"""Turns the value of --agent into a proposer. Every mistake in it shows here, before any network call."""

from pathlib import Path

from workbench import content
from workbench.errors import UserError
from workbench.proposers.endpoint import HOSTED_URLS, Endpoint, find_endpoint
from workbench.proposers.model import ModelProposer
from workbench.proposers.profiles import Profile, load_profile, load_profiles
from workbench.proposers.protocol import Proposer
from workbench.proposers.stream import Api


def make_proposer(agent: str, *, base_url: str | None, variants: list[Path]) -> Proposer:
    if agent == "builtin":
        if base_url is not None:
            raise UserError("The built-in agent uses no server. With --base-url, give --agent openai:MODEL.")
        from workbench.proposers.builtin import BuiltinProposer

        return BuiltinProposer(variants)

    paths = content.agent_profiles()
    profile = load_profile(paths[agent]) if agent in paths else _bare_profile(agent)
    endpoint = find_endpoint(profile, base_url)
    if agent not in paths:
        profile = _with_known_settings(profile, endpoint)
    return ModelProposer(profile, endpoint, _connect(profile, endpoint))


def _bare_profile(agent: str) -> Profile:
    provider, colon, model = agent.partition(":")
    choices = ", ".join(["builtin", *content.agent_profiles(), "openai:MODEL"]) + " or anthropic:MODEL"
    if provider == "command" and colon:
        raise UserError(f"command: agents are not available in this version. Use {choices}.")
    if provider not in HOSTED_URLS:
        raise UserError(f"There is no agent named {agent!r}. Use {choices}.")
    if not model.strip():
        raise UserError(f"The agent {agent!r} names no model. Write {provider}:MODEL.")
    return Profile.model_validate({"provider": provider, "model": model.strip()})


def _with_known_settings(bare: Profile, endpoint: Endpoint) -> Profile:
    for known in load_profiles().values():
        if (known.provider, known.model) == (bare.provider, bare.model):
            return known if endpoint.hosted else known.model_copy(update={"prices": None, "api": None})
    return bare


def _connect(profile: Profile, endpoint: Endpoint) -> Api:
    # Each SDK takes seconds to import, and a machine that only runs the built-in agent may have neither.
    try:
        if profile.provider == "anthropic":
            from workbench.proposers.anthropic_api import AnthropicApi

            return AnthropicApi(profile, endpoint)
        from workbench.proposers.openai_api import OpenAiApi

        return OpenAiApi(profile, endpoint)
    except ImportError as error:
        raise UserError(f"The {profile.provider} SDK cannot be loaded: {error}. Run `make install`.") from None
