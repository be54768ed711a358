"""The MCP server that gives a coding agent a model's tools for one round. The workbench that started it runs them."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from workbench import __version__
from workbench.agents import tools
from workbench.agents.mailbox import Mailbox


async def serve(mailbox: Mailbox) -> None:
    in_turn = asyncio.Lock()

    async def list_tools(context: Any, parameters: Any) -> types.ListToolsResult:
        listed = [
            types.Tool(name=name, description=about, input_schema=schema) for name, about, schema in tools.schemas()
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: Any, parameters: types.CallToolRequestParams) -> types.CallToolResult:
        async with in_turn:
            call = mailbox.post(parameters.name, json.dumps(parameters.arguments or {}))
            while (answer := mailbox.answer_to(call)) is None and mailbox.folder.exists():
                await asyncio.sleep(0.05)
        text, is_error = (answer.text, answer.is_error) if answer else ("The round is over.", True)
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

    server = Server("workbench", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(serve(Mailbox(Path(sys.argv[1]))))
