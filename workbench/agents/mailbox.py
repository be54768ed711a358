"""Carries a coding agent's tool calls from its MCP server to the workbench, as files in a private folder.

The tools run in the workbench's own process, so they have its warm Evaluator and its GPU, whatever the client's sandbox
and environment hide.
"""

import json
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

from workbench.agents.conversation import Answered, ToolCall

SERVER_MODULE = "workbench.mcp_server.round_tools"


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def placeholders(self) -> dict[str, str]:
        """Writes the server's configuration, and returns the values that a profile's command may name."""
        # The client may not pass PYTHONPATH on, so the package's own folder is given.
        code = (
            "import sys, runpy; sys.path.append(sys.argv.pop()); runpy.run_module(sys.argv.pop(), run_name='__main__')"
        )
        arguments = ["-P", "-c", code, str(self.folder), SERVER_MODULE, str(Path(__file__).parents[2])]
        server = {"command": sys.executable, "args": arguments}
        (config := self.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"workbench": server}}))
        as_toml = {f"mcp_{key}": json.dumps(value, ensure_ascii=False) for key, value in server.items()}
        return {"mcp_config": str(config), **as_toml}

    def post(self, name: str, arguments: str) -> ToolCall:
        call = ToolCall(id=secrets.token_hex(6), name=name, arguments=arguments)
        self._put(f"{call.id}.call", call.model_dump_json())
        return call

    def calls(self) -> Iterator[ToolCall]:
        """Yields the calls that wait, oldest first, and removes each."""
        for path in sorted(self.folder.glob("*.call"), key=lambda path: path.stat().st_mtime_ns):
            call = ToolCall.model_validate_json(path.read_bytes())
            path.unlink()
            yield call

    def answer(self, answered: Answered) -> None:
        self._put(f"{answered.call.id}.answer", answered.model_dump_json(exclude={"source"}))

    def answer_to(self, call: ToolCall) -> Answered | None:
        path = self.folder / f"{call.id}.answer"
        return Answered.model_validate_json(path.read_bytes()) if path.exists() else None

    def _put(self, name: str, text: str) -> None:
        (partial := self.folder / f"{name}.partial").write_text(text, encoding="utf-8")
        partial.replace(self.folder / name)
