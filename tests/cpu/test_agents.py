"""The model agents, through the real SDKs, against scripted servers on loopback."""

import contextlib
import json
import subprocess
import sys
import time
import typing
from email.utils import formatdate

import pytest
from model_servers import (
    CACHE_READ_TOKENS,
    CACHE_WRITE_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Chunks,
    Cut,
    KeepAlive,
    ModelServer,
    Overload,
    Reply,
    Status,
    calling,
    clean_environment,
    isolate,
)

from workbench import catalog
from workbench.agents import endpoint, retries
from workbench.agents.choose import make_agent
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import Prices, load_profiles
from workbench.agents.protocol import Prompt
from workbench.agents.workspace import Workspace
from workbench.errors import AgentError, UserError
from workbench.records import Usage, quiet

KERNEL = "def run(x):\n    return x  # \u00b5s \U0001f680\n"
GOOD = f"Idea: skip masked blocks\n\nThey add nothing.\n\n```python\n{KERNEL}```\n"
REQUEST = Prompt(system="You write kernels.", prompt="Make it faster.")
KEY = "made-up-provider-key"
PRICES = "[prices]\ninput = 4\noutput = 20\ncache_read = 0.5\ncache_write = 5\n"
COST_USD = (300 * 4 + 600 * 0.5 + 100 * 5 + 200 * 20) / 1e6
every_api = pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])


@pytest.fixture(autouse=True)
def waits(monkeypatch, tmp_path):
    isolate(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agents").mkdir()
    slept = []
    monkeypatch.setattr(retries, "sleep", slept.append)
    return slept


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *script: stack.enter_context(ModelServer(script))


@pytest.fixture
def hosted(serve, monkeypatch, tmp_path):
    """A proposer for which a scripted server takes the place of the provider's own."""

    def start(api, *script, settings="", name="m"):
        server = serve(*script)
        provider = "anthropic" if api == "anthropic" else "openai"
        url = server.url.removesuffix("/v1") if api == "anthropic" else server.url
        monkeypatch.setitem(endpoint.HOSTED_URLS, provider, url)
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
        override = 'api = "chat"' if api == "chat" else ""
        text = f'provider = "{provider}"\nmodel = "{name}"\n{override}\n{settings}\n{PRICES}'
        (tmp_path / "agents/mine.toml").write_text(text)
        return make(f"{provider}:{name}"), server

    return start


def make(agent, base_url=None):
    return make_agent(agent, base_url=base_url, variants=[])


@every_api
def test_a_reply_becomes_a_proposal_with_its_accounts(hosted, api):
    proposer, server = hosted(api, GOOD)
    proposal = proposer.propose(REQUEST, quiet)
    assert (proposal.reply, proposal.kernel, proposal.flaw) == (GOOD, KERNEL, None)
    assert (proposal.idea, proposal.plan) == ("skip masked blocks", "They add nothing.")
    assert proposer.priced
    assert proposal.usage.model_dump() == {
        "input_tokens": INPUT_TOKENS,
        "cache_read_tokens": CACHE_READ_TOKENS,
        "cache_write_tokens": CACHE_WRITE_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
        "cost_usd": pytest.approx(COST_USD),
    }
    [request] = server.requests
    assert (request.api, request.system, request.prompt) == (api, REQUEST.system, REQUEST.prompt)
    assert KEY in request.headers.get("x-api-key", "") + request.headers.get("authorization", "")


@every_api
def test_thinking_is_reported_and_is_never_the_answer(hosted, api):
    proposer, _ = hosted(api, Reply("I am not sure.", thinking=GOOD))
    lines = []
    proposal = proposer.propose(REQUEST, lines.append)
    assert (proposal.reply, proposal.kernel, proposal.flaw) == ("I am not sure.", None, "no_kernel")
    assert lines == ["asking m", "m is thinking", "m is writing"]


@every_api
@pytest.mark.parametrize(("text", "end"), [(GOOD[:-12], "truncated"), ("I cannot.", "refused")])
def test_a_flawed_reply_is_paid_for_and_not_retried(hosted, api, text, end):
    proposer, server = hosted(api, Reply(text, end=end))
    proposal = proposer.propose(REQUEST, quiet)
    assert (proposal.reply, proposal.kernel, proposal.flaw) == (text, None, end)
    assert proposal.usage.cost_usd == pytest.approx(COST_USD)
    assert len(server.requests) == 1


@every_api
def test_passing_failures_do_not_cost_the_round(hosted, waits, api):
    proposer, server = hosted(
        api, Status(429, retry_after=7), Cut(), Cut(GOOD, clean=True), Overload(), Status(529), GOOD
    )
    lines = []
    proposal = proposer.propose(REQUEST, lines.append)
    assert (proposal.kernel, proposal.reply.count("## A failed attempt"), len(server.requests)) == (KERNEL, 5, 6)
    assert waits[0] == 7 and waits[1:] == sorted(waits[1:]) and waits[-1] >= 12
    assert "HTTP 429: scripted failure; attempt 2 in 7.0 s, as the server asked" in lines
    assert any(line.startswith("Overloaded; attempt 5") for line in lines)
    # Only Anthropic reports the input before the reply ends.
    assert proposal.usage.input_tokens == INPUT_TOKENS * (4 if api == "anthropic" else 1)
    assert proposal.usage.cost_usd == pytest.approx(COST_USD + (3 * 2020e-6 if api == "anthropic" else 0))


@every_api
def test_retries_outlast_a_long_outage_and_are_bounded(hosted, waits, api):
    proposer, server = hosted(api, *[Overload()] * 60)
    with pytest.raises(AgentError, match=r"failed \d\d times in a row \(Overloaded\).*--resume") as error:
        proposer.propose(REQUEST, quiet)
    assert 1700 < sum(waits) <= 1800 and max(waits) <= 60
    assert (f"{1001 * len(server.requests):,} tokens" in str(error.value)) == (api == "anthropic")


@pytest.mark.parametrize(
    ("body", "wait_s"),
    [
        ({"error": {"message": "Rate limit reached. Please try again in 1m26.4s. Visit the docs."}}, 86.4),
        ({"error": {"message": "Please retry after 60 seconds."}}, 60),
        ({"message": "try again in 250ms"}, 0.25),
        ([{"error": {"code": 429, "message": "Quota.", "details": [{"retryDelay": "34s"}]}}], 34),
        ({"error": {"message": "Try again in a while, or after 3 attempts."}}, None),
    ],
)
def test_a_delay_in_an_errors_body_is_read(body, wait_s):
    assert ApiFailure.from_body(body, 429).wait_s == pytest.approx(wait_s)


@every_api
def test_a_server_that_sends_only_keep_alives_is_given_up(hosted, api):
    _, server = hosted(api, KeepAlive(), KeepAlive())
    agent = make_agent("mine", base_url=None, variants=[], timeout_s=0.3)
    with pytest.raises(AgentError, match=r"timed out 2 times \(no whole reply came in 0.3 s\).*--agent-timeout"):
        agent.propose(REQUEST, quiet)
    assert len(server.requests) == 2


def with_turns(turns, kernel=""):
    workspace = Workspace(kernel)
    workspace.turns = turns
    return REQUEST.model_copy(update={"workspace": workspace})


@every_api
def test_a_reply_that_was_all_thinking_is_told_so_and_gets_more_room(hosted, api):
    thought = Reply(end="truncated", thinking="Hmm.")
    proposer, server = hosted(api, thought, GOOD, thought, settings="max_output_tokens = 1000")
    proposal = proposer.propose(with_turns(3), quiet)
    assert (proposal.kernel, proposal.usage.cost_usd) == (KERNEL, pytest.approx(2 * COST_USD))
    assert "Thinking used up" in server.requests[1].prompt + "".join(server.requests[1].answers)
    assert proposer.propose(REQUEST, quiet).flaw == "only_thinking"
    limits = [value for each in server.requests for key, value in each.body.items() if key.startswith("max_")]
    assert limits == [1000, 2000, 2000]


def test_room_that_the_server_refuses_is_given_back(hosted):
    script = Reply(end="truncated"), Status(400, "max_tokens: 2000 > 1500"), GOOD
    proposer, server = hosted("anthropic", *script, settings="max_output_tokens = 1000")
    assert proposer.propose(with_turns(3), quiet).kernel == KERNEL
    assert [each.body["max_tokens"] for each in server.requests] == [1000, 2000, 1000]


@every_api
def test_mistakes_in_tool_calls_are_answered_and_a_cut_call_does_not_run(hosted, api):
    proposer, server = hosted(
        api,
        calling(("submit", {"idea": "none"}), ("edit", {"old": "x", "new": "y"}), ("run", {}), ("write", '{"sou')),
        calling(("edit", {"old": "absent", "new": ""}), ("submit", {"idea": "too soon"})),
        calling(("write", '{"source": "def ru'), end="truncated"),
        calling(("edit", {"old": "return x", "new": "return -x"}), ("submit", {"idea": "Negate. Why.", "notes": "Hi"})),
    )
    proposal = proposer.propose(with_turns(4, KERNEL), quiet)
    expected = ["still the parent", "occurs 2 times", "no tool 'run'", "Invalid JSON", "occurs 0 times", "Nothing was"]
    answers = server.requests[-1].answers
    assert [words in answer for words, answer in zip(expected, answers, strict=False)] == [True] * 6
    assert "smaller edits" in answers[-1]
    assert (proposal.kernel, proposal.idea, proposal.notes) == (KERNEL.replace("return x", "return -x"), "Negate", "Hi")


@every_api
def test_turns_are_bounded_and_the_working_file_is_then_taken(hosted, api):
    edits = [calling(("edit", {"old": "def", "new": "#\ndef"}), text="Idea: comments")] * 5
    proposer, server = hosted(api, *edits)
    proposal = proposer.propose(with_turns(3, KERNEL), quiet)
    assert (len(server.requests), proposal.kernel, proposal.idea) == (3, "#\n" * 3 + KERNEL, "comments")
    assert "round's last" in server.requests[2].answers[-1]


@pytest.mark.parametrize(
    "refusal",
    [
        Status(400, "registry.example/library/m does not support tools"),
        Status(400, '"auto" tool choice requires --enable-auto-tool-choice to be set'),
        Status(500, "tools param requires --jinja flag"),
    ],
)
def test_a_server_that_refuses_tools_is_asked_without(serve, refusal):
    server = serve(refusal, GOOD, GOOD)
    proposer = make("openai:m", server.url)
    assert [proposer.propose(with_turns(3), quiet).kernel for _ in range(2)] == [KERNEL] * 2
    assert ["tools" in each.body for each in server.requests] == [True, False, False]


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def counts(**usage):
    return {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5} | usage}


def test_the_dialects_of_mistral_gemini_and_openrouter(serve):
    def call(name, tool, /, **arguments):
        function = {"name": tool, "arguments": json.dumps(arguments)}
        return {"index": 0, "id": name, "function": function, "extra_content": {"google": {"thought_signature": name}}}

    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": GOOD}]}
    detail = {"type": "reasoning.text", "index": 0}
    first = [delta(content=[thinking]), delta(content=[{"type": "text", "text": "Two calls."}])]
    first += [
        delta(reasoning_details=[detail | {"text": "a"}]),
        delta(reasoning_details=[detail | {"text": "b", "signature": "s"}]),
    ]
    first += [
        delta(tool_calls=[call("a", "write", source=KERNEL)]),
        delta("stop", tool_calls=[call("b", "read", name="x")]),
    ]
    second = [delta("stop", tool_calls=[call("c", "submit", idea="done")]), counts(cost=0.25)]
    server = serve(Chunks([*first, counts(total_tokens=115, cost=0.5)]), Chunks(second))
    proposal = make("openai:m", server.url).propose(with_turns(3), quiet)
    assert (proposal.kernel, proposal.usage.output_tokens, proposal.usage.cost_usd) == (KERNEL, 110, 0.75)
    sent = server.requests[1].since[0]
    assert sent["content"] == [thinking, {"type": "text", "text": "Two calls."}]
    assert sent["reasoning_details"] == [detail | {"text": "ab", "signature": "s"}]
    assert [each["extra_content"]["google"]["thought_signature"] for each in sent["tool_calls"]] == ["a", "b"]


@pytest.mark.parametrize(("tokens", "is_cut"), [(4096, True), (2051, True), (7000, False)])
def test_a_server_that_silently_cuts_the_prompt_is_noticed(serve, tokens, is_cut):
    server = serve(Chunks([delta("stop", content=GOOD), counts(prompt_tokens=tokens)]))
    with pytest.raises(AgentError, match=r"read only.*OLLAMA_CONTEXT") if is_cut else contextlib.nullcontext():
        assert make("openai:m", server.url).propose(Prompt(system="x" * 24_000, prompt=""), quiet).kernel == KERNEL


@every_api
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (Status(401, f"Incorrect key:\n{KEY}, that is sk-ab***yz"), r"refused the key.*Check \w+_API_KEY"),
        (Status(404, kind="not_found_error"), "does not know the model m"),
        (Status(429, kind="insufficient_quota"), "quota is used up"),
        (Status(400, "Your credit balance is too low"), "quota is used up"),
        (Status(400, "prompt is too long: 9 tokens > 8 maximum"), "too long for m"),
        (Status(500, "the request exceeds the available context size"), "too long for m"),
        (Status(400, "The prompt has 9018 tokens, but the model takes 8192 (`--max-model-len`)"), "too long for m"),
        (Status(403), "denied access"),
        (Status(422, "no such effort"), "rejected the request.*no such effort"),
        (Status(429, retry_after=7200), "wait of 120 minutes"),
    ],
)
def test_a_lasting_failure_stops_at_once_with_one_line(hosted, waits, api, step, expected):
    proposer, server = hosted(api, step, GOOD)
    with pytest.raises(AgentError, match=expected) as error:
        proposer.propose(REQUEST, quiet)
    assert (len(server.requests), waits) == (1, [])
    assert not any(text in str(error.value) for text in (KEY, "sk-ab", "\n"))


def test_retry_after_is_read_in_all_its_forms():
    def wait_s(**headers):
        return ApiFailure.from_body("busy", 429, {k.replace("_", "-"): v for k, v in headers.items()}).wait_s

    assert wait_s(retry_after="2", retry_after_ms="1500") == 1.5
    assert wait_s(retry_after=formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=5)
    assert wait_s(retry_after=formatdate(0, usegmt=True)) == 0
    assert [wait_s(retry_after=value) for value in ("soon", "nan", "-1", "")] == [None] * 4


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"error": {"type": "invalid_request_error", "message": "bad"}}, 400, "bad"),
        ({"code": 503, "message": "loading"}, 503, "loading"),
        ({"detail": "no"}, None, "no"),
        ({"error": "out of memory"}, None, "out of memory"),
        (None, None, "no explanation"),
    ],
)
def test_errors_inside_a_stream_are_read_in_each_servers_layout(body, status, message):
    failure = ApiFailure.from_body(body)
    assert (failure.status, failure.message) == (status, message)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_server_that_is_down_ends_in_one_line(provider):
    with ModelServer([]) as server:
        proposer = make(f"{provider}:m", server.url)
    with pytest.raises(AgentError, match=r"failed 6 times.*connection failed.*refused"):
        proposer.propose(REQUEST, quiet)


@every_api
def test_a_reply_without_counts_has_an_unknown_cost(hosted, api):
    proposer, _ = hosted(api, Reply(GOOD, usage=False))
    proposal = proposer.propose(REQUEST, quiet)
    assert (proposal.kernel, proposal.usage) == (KERNEL, Usage(cost_usd=None))


def test_half_a_character_can_still_be_saved(hosted):
    proposer, _ = hosted("chat", "broken \ud83d text")
    assert proposer.propose(REQUEST, quiet).reply == "broken \ufffd text"


def sent_body(hosted, api, name="m"):
    proposer, server = hosted(api, GOOD, settings='reasoning_effort = "high"\nmax_output_tokens = 999', name=name)
    proposer.propose(REQUEST, quiet)
    return server.requests[0].body


def test_anthropic_is_asked_to_think_and_to_cache(hosted):
    body = sent_body(hosted, "anthropic")
    assert (body["max_tokens"], body["output_config"], body["thinking"]["type"]) == (
        999,
        {"effort": "high"},
        "adaptive",
    )
    assert body["system"][0]["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize(("name", "breakpoint_"), [("gpt-5.5", False), ("gpt-5.6-sol", True), ("gpt-6-luna", True)])
def test_openai_is_asked_to_think_and_to_cache_but_not_to_store(hosted, name, breakpoint_):
    body = sent_body(hosted, "responses", name)
    assert (body["max_output_tokens"], body["reasoning"]["effort"], body["store"]) == (999, "high", False)
    assert body["prompt_cache_key"]
    assert ("prompt_cache_breakpoint" in body["input"][0]["content"][0]) == breakpoint_


def test_hosted_chat_uses_the_new_name_for_the_limit(hosted):
    body = sent_body(hosted, "chat")
    assert (body["max_completion_tokens"], body["reasoning_effort"], "max_tokens" in body) == (999, "high", False)


def test_an_account_that_may_not_see_summaries_goes_without(hosted):
    script = Status(400, "Unsupported value: reasoning.summary"), GOOD
    proposer, server = hosted("responses", *script, settings='reasoning_effort = "low"')
    assert proposer.propose(REQUEST, quiet).kernel == KERNEL
    assert server.requests[1].body["reasoning"] == {"effort": "low"}


def test_a_local_server_gets_plain_chat_and_may_reject_the_request_for_counts(serve):
    server = serve(Status(422, "Unused fields in the request: {'stream_options'}"), GOOD, GOOD)
    proposer = make("openai:org/model:8b", server.url + "/")
    assert [proposer.propose(REQUEST, quiet).kernel for _ in range(2)] == [KERNEL, KERNEL]
    assert [set(request.body) for request in server.requests[1:]] == [{"model", "messages", "stream"}] * 2
    assert server.requests[0].body["model"] == "org/model:8b"


def test_a_base_url_without_its_path_is_explained(serve):
    with pytest.raises(AgentError, match="ends in /v1"):
        make("openai:m", serve(GOOD).url.removesuffix("/v1")).propose(REQUEST, quiet)


def test_another_server_inherits_limits_but_only_a_named_profile_keeps_prices(serve, tmp_path):
    (tmp_path / "agents/mine.toml").write_text(f'provider = "openai"\nmodel = "m"\nmax_output_tokens = 50\n{PRICES}')
    server = serve(GOOD, GOOD)
    bare, named = make("openai:m", server.url), make("mine", server.url)
    assert bare.propose(REQUEST, quiet).usage.cost_usd is None
    assert named.propose(REQUEST, quiet).usage.cost_usd == pytest.approx(COST_USD)
    assert [request.body["max_tokens"] for request in server.requests] == [50, 50]
    assert "127.0.0.1" not in bare.description


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("server_key", ["", "made-up-server-key"])
@pytest.mark.parametrize("header", ["X-Gateway", "Authorization", "authorization"])
def test_the_providers_credentials_never_reach_another_server(serve, monkeypatch, provider, server_key, header):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"{provider.upper()}_{name}", KEY)
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", f"{header}: {KEY}")
    monkeypatch.setenv("WORKBENCH_API_KEY", server_key)
    server = serve(Status(401))
    with pytest.raises(AgentError, match="WORKBENCH_API_KEY"):
        make(f"{provider}:m", server.url).propose(REQUEST, quiet)
    headers = str(server.requests[0].headers)
    assert KEY not in headers and (server_key or endpoint.NO_KEY) in headers


def test_the_sdks_own_url_variable_keeps_its_key(serve, monkeypatch):
    server = serve(GOOD)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    make("openai:m").propose(REQUEST, quiet)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_proxy_is_not_used_for_loopback(serve, monkeypatch, provider):
    monkeypatch.setenv("HTTP_PROXY", serve().url.removesuffix("/v1"))
    assert make(f"{provider}:m", serve(GOOD).url).propose(REQUEST, quiet).kernel == KERNEL


@pytest.mark.parametrize(
    ("agent", "base_url", "expected"),
    [
        ("gemini:pro", None, "no agent named 'gemini:pro'.*builtin, claude-code, claude-opus"),
        ("", None, "no agent named"),
        ("openai", None, "names no model"),
        ("anthropic: ", None, "names no model"),
        ("command:./agent", None, "not found"),
        ("command:sh 'x", None, "Quote it"),
        ("command: ", None, "names no program"),
        ("command:sh", "http://127.0.0.1:1", "Leave out --base-url"),
        ("openai:m", None, "OPENAI_API_KEY is not set"),
        ("openai:m", "https://api.openai.com/v1/", "OPENAI_API_KEY is not set"),
        ("claude-opus", None, "ANTHROPIC_API_KEY is not set"),
        ("builtin", "http://localhost:1", "uses no server"),
        *[
            ("openai:m", url, "not an http or https URL")
            for url in ("", "localhost:8000", "http://", "http://[::1", "http://a:port", "http://a b", "http://a..b")
        ],
        ("openai:m", "http://me:hunter2@localhost/v1", "password.*WORKBENCH_API_KEY"),
    ],
)
def test_bad_choices_are_explained(agent, base_url, expected):
    with pytest.raises(UserError, match=expected) as error:
        make(agent, base_url)
    assert "hunter2" not in str(error.value)


def test_a_garbled_key_is_explained(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "\u201cquoted\u201d")
    with pytest.raises(UserError, match="Copy the key again"):
        make("openai:m")


def test_a_missing_sdk_is_explained(serve, monkeypatch):
    monkeypatch.delitem(sys.modules, "workbench.agents.openai_api", raising=False)
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UserError, match="openai SDK cannot be loaded"):
        make("openai:m", serve().url)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'provider = "openai"\nmodel = "m"\neffort = "high"', r"unknown key effort \(known: .*reasoning_effort"),
        (b'provider = "openai"\nmodel = "m"\n[prices]\ninput = 1', "prices.output: Field required"),
        (b'provider = "openai"\nmodel = "m"\n[prices]\ninput = -1\noutput = nan', "prices.input.*prices.output"),
        (b'provider = "openai"\nmodel = "m"\nmax_output_tokens = true', "max_output_tokens"),
        (b'provider = "anthropic"\nmodel = "m"\napi = "chat"', "api applies only"),
        (b'provider = "anthropic"\nmodel = "m"\nreasoning_effort = "none"', "lowest"),
        (b"provider = openai", "not valid TOML.*line 1"),
        (b"model = 'caf\xe9'", "not UTF-8"),
        (b"", "provider: Field required"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, data, expected):
    (tmp_path / "agents/mine.toml").write_bytes(data)
    with pytest.raises(UserError, match=rf"mine\.toml.*{expected}"):
        make("mine")


def test_a_profile_saved_on_windows_overrides_the_shipped_one(tmp_path):
    (tmp_path / "agents/claude-opus.toml").write_bytes(b'\xef\xbb\xbfprovider = "openai"\r\nmodel = "m"\r\n')
    profile = load_profiles()["claude-opus"]
    assert (profile.model, profile.prices, profile.key_variable) == ("m", None, "OPENAI_API_KEY")


def test_cached_input_without_a_price_counts_as_input():
    usage = Usage(input_tokens=1_000_000, cache_read_tokens=500_000, cache_write_tokens=100_000)
    assert Prices(input=2, output=10).cost_usd(usage) == 2


def test_shipped_profiles_name_models_that_the_sdks_list():
    from anthropic.types import Model
    from openai.types import ChatModel

    listed = {"anthropic": typing.get_args(typing.get_args(Model)[0]), "openai": typing.get_args(ChatModel)}
    profiles = [profile for profile in load_profiles().values() if profile.provider != "command"]
    assert {profile.provider for profile in profiles} == listed.keys()
    assert [profile.model for profile in profiles if profile.model not in listed[profile.provider]] == []


def test_choosing_imports_neither_an_sdk_nor_torch():
    code = "import sys, workbench.agents.choose; print({'openai', 'anthropic', 'torch'} & sys.modules.keys())"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=catalog.SHIPPED, env=clean_environment())
    assert output.strip() == b"set()"
