"""A tool or keyword that does not exist is found before the program makes any call."""

import pytest

from tests.codemode.harness import ending_of, open_programs, outcomes
from tests.support.processes import linux_only
from trio_tools import Tool, tool

pytestmark = linux_only

WRITE = "await tools.echo('write')\n"


async def anything(**options: int) -> int:
    return len(options)


async def send(arguments):
    return arguments


CLOSED = {"type": "object", "properties": {"from": {}}, "additionalProperties": False}
TOOLS = (
    tool(anything, name="shop.anything"),
    Tool.from_schema(send, name="closed", input_schema=CLOSED),
    Tool.from_schema(send, name="open", input_schema={"type": "object", "properties": {"a": {}}}),
)


async def test_a_typo_fails_the_program_before_any_call():
    typos = {
        "await tools.ecoh(1)": ("unknown_tool", 2, "Did you mean tools.echo?"),
        "await tools.shop.anythin()": ("unknown_tool", 2, "Did you mean tools.shop.anything?"),
        "await asyncio.gather(*map(tools.ecoh, [1]))": ("unknown_tool", 2, "tools.ecoh"),
        "await tools.add(a=1, c=2)": ("invalid_input", 2, "no parameter 'c'. It takes: a, b."),
        "await tools.closed(form=1)": ("invalid_input", 2, "It takes: from_, from."),
        "async def f():\n  await tools.ecoh()\ntry: 1\nexcept: pass\nawait f()": ("unknown_tool", 3, "ecoh"),
        "try: await tools.ecoh()\nexcept ToolError: pass": ("unknown_tool", 2, "ecoh"),
        "try: await tools.add(c=1)\nexcept KeyError: pass": ("invalid_input", 2, "'c'"),
        "try: await tools.ecoh()\nfinally: pass": ("unknown_tool", 2, "ecoh"),
        "try: 1 / 0\nexcept Exception: await tools.ecoh()": ("unknown_tool", 3, "ecoh"),
    }
    async with open_programs(*TOOLS) as run:
        for program, (kind, line, said) in typos.items():
            result = await run(WRITE + program)
            assert (ending_of(result), result.calls) == (("failed", kind, line), ()), program
            assert said in result.error.message
            assert "Nothing ran." in result.error.message


@pytest.mark.parametrize("keep_state", [False, True])
async def test_a_program_that_would_have_worked_runs(keep_state):
    programs = [
        "try: await tools.ecoh()\nexcept AttributeError: pass",
        "try: await tools.add(c=1)\nexcept (KeyError, ToolError): pass",
        "async def f(): await tools.ecoh()\nasync def g(): await f()\ntry: await g()\nexcept: pass",
        "async def safe(call):\n  try: await call\n  except ToolError: pass\nawait safe(tools.add(c=1))",
        "await asyncio.gather(tools.add(c=1), return_exceptions=True)",
        "import contextlib\nwith contextlib.suppress(Exception): await tools.ecoh()",
        "if hasattr(tools.shop, 'new'): await tools.shop.new()",
        "if 'new' in dir(tools): await tools.new()",
        "tools = []\ntools.append(1)",
        "(lambda tools: tools.upper())('a')",
        "tools.twice = lambda n: 2 * n\ntools.twice(n=1)",
        "tools.echo.__name__.upper(), tools.ToolError.kind, await tools.search_tools(query='add')",
        "await tools.shop.anything(x=1), await tools.open(b=1), await tools.closed(from_=1)",
        "await tools.add(**{'a': 1}, b=2)",
    ]
    async with open_programs(*TOOLS, keep_state=keep_state) as run:
        for program in programs:
            result = await run(WRITE + program)
            assert (result.status, outcomes(result)[:1]) == ("ok", [("echo", "ok")]), (program, result.text)


async def test_a_typo_leaves_kept_variables_alone():
    async with open_programs(keep_state=True) as run:
        await run("x = 1")
        assert not (await run("x = 2\nawait tools.ecoh()")).ok
        assert (await run("x")).value == 1
