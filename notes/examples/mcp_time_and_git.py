"""One program that combines two published MCP servers: when was each commit made, in Tokyo?

Needs git and, in a checkout: pip install '.[mcp]' mcp-server-time mcp-server-git
With a Git older than 2.52, add 'gitpython<3.3'.
"""

import os
import subprocess
import sys
import tempfile

import trio

from trio_tools import open_runtime
from trio_tools.codemode import CodeMode
from trio_tools.mcp import McpServer

# What a model would write. The git server answers in text, the time server with structured content.
PROGRAM = """
import asyncio, re

async def in_tokyo(utc_time):
    reply = await tools.time.convert_time(source_timezone="UTC", time=utc_time, target_timezone="Asia/Tokyo")
    return reply["target"]["datetime"][11:16]

log = await tools.git.git_log(repo_path={repository!r})
commits = re.findall(r"Date: \\S+ (\\d\\d:\\d\\d).*\\nMessage: (.*)", log)
times = await asyncio.gather(*(in_tokyo(utc_time) for utc_time, _ in commits))
{{message: time for (_, message), time in zip(commits, times)}}
"""


def make_repository(path):
    git = ["git", "-C", path, "-c", "user.name=Example", "-c", "user.email=example@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for message, time in [("Start", "01:15"), ("Fix the build", "13:40")]:
        date = f"2026-03-02T{time}:00+00:00"
        commit = [*git, "commit", "--quiet", "--allow-empty", "--no-gpg-sign", "-m", message]
        subprocess.run(commit, check=True, env={**os.environ, "GIT_AUTHOR_DATE": date})


async def main(repository):
    servers = [
        McpServer.stdio("time", sys.executable, ["-m", "mcp_server_time", "--local-timezone", "UTC"]),
        McpServer.stdio("git", sys.executable, ["-m", "mcp_server_git", "--repository", repository]),
    ]
    async with open_runtime([*servers, CodeMode()]) as runtime, runtime.open_session() as session:
        result = await session.call("execute", {"code": PROGRAM.format(repository=repository)})
    for call in result.calls:
        print(call.name, call.status)
    print(result.text)
    assert result.value == {"Fix the build": "22:40", "Start": "10:15"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        make_repository(directory)
        trio.run(main, directory)
