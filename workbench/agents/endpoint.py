"""Decides which URL a model's requests go to, and which credentials go with them."""

import ipaddress
import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from workbench.agents.profiles import ModelProfile, Provider
from workbench.errors import UserError

HOSTED_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
SERVER_KEY_VARIABLE = "WORKBENCH_API_KEY"
# A placeholder for the API key. Given none at all, the SDKs look for one in the environment and on disk.
NO_KEY = "no-key-is-set"


@dataclass(frozen=True)
class Endpoint:
    url: str
    hosted: bool
    """Whether this is the provider's own service."""
    key_variable: str
    key: str = field(repr=False)
    headers: dict[str, str | None] = field(repr=False)
    """HTTP headers that override those that the SDK takes from the environment. None leaves a header out."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def loopback(self) -> bool:
        """Whether the server is on localhost, which a proxy named in the environment cannot reach."""
        name = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name == "localhost"


def find_endpoint(profile: ModelProfile, base_url: str | None) -> Endpoint:
    """Returns the URL and key to use. The provider's key goes only to its SDK's default URL, not to a third party."""
    provider = profile.provider
    url_variable = f"{provider.upper()}_BASE_URL"
    hosted_url = HOSTED_URLS[provider]
    default_url = _checked_url(os.environ.get(url_variable) or hosted_url, url_variable, provider)
    url = default_url if base_url is None else _checked_url(base_url, "--base-url", provider)

    hosted = url == hosted_url
    third_party = url not in (hosted_url, default_url)
    key_variable = SERVER_KEY_VARIABLE if third_party else profile.key_variable
    key = os.environ.get(key_variable, "").strip()
    if hosted and not key:
        raise UserError(
            f"{provider}:{profile.model} needs a key, and {key_variable} is not set. "
            "Set it, give --base-url for a local server, or use --agent builtin."
        )
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{key_variable} holds characters that no key has. Copy the key again.")
    key = key or NO_KEY
    return Endpoint(url, hosted, key_variable, key, _without_account_headers(provider, key) if third_party else {})


def _without_account_headers(provider: Provider, key: str) -> dict[str, str | None]:
    custom = os.environ.get(f"{provider.upper()}_CUSTOM_HEADERS", "").split("\n")
    names = ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in custom)]
    return {name: f"Bearer {key}" if name.lower() == "authorization" else None for name in names if name}


def _checked_url(url: str, source: str, provider: Provider) -> str:
    # No message repeats the URL, which may hold a password.
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.port != 0 and (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise UserError(f"{source} is not an http or https URL. Give one such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            f"{source} holds a user name, a password or a query. "
            f"Give the plain URL, and put the server's key in {SERVER_KEY_VARIABLE}."
        )
    # Anthropic's SDK adds the /v1 that OpenAI's expects in the URL.
    return url.removesuffix("/v1") if provider == "anthropic" else url
