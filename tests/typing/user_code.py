"""Code as a user writes it, for mypy, which fails if it misses a mistake marked `type: ignore`."""

from dataclasses import dataclass
from typing import Any

from typing_extensions import assert_type

from trio_tools import Call, Context, Result, Tool, open_runtime, tool


@tool
async def add(a: int, b: int = 0) -> int:
    return a + b


@tool(timeout=5)
def balance(ctx: Context[dict[str, float]], account: str) -> float:
    assert_type(ctx.deps, dict[str, float])
    return ctx.deps[account]


class Notes:
    @tool
    async def find(self, query: str, *, limit: int = 10) -> list[str]:
        return [query][:limit]

    @tool(name="notes.count")
    def count(self) -> int:
        return 0


class PinnedNotes(Notes):
    async def first(self) -> str:
        await self.find(1)  # type: ignore[arg-type]
        return (await self.find("pinned"))[0]


@dataclass
class Holder:
    held: Tool


async def functions() -> None:
    assert_type(await add(1, b=2), int)
    await add("1")  # type: ignore[arg-type]
    tool(add, timout=5)  # type: ignore[call-overload]


async def methods(notes: Notes, holder: Holder) -> None:
    assert_type(await notes.find("a", limit=1), list[str])
    assert_type(await Notes.find(notes, "a"), list[str])
    assert_type(notes.count(), int)
    assert_type(notes.find.name, str)
    assert_type(holder.held("any", "thing"), Any)
    await notes.find(1)  # type: ignore[arg-type]
    await notes.find()  # type: ignore[call-arg]
    await notes.find("a", limt=1)  # type: ignore[call-arg]
    notes.count(1)  # type: ignore[call-arg]


async def sessions(notes: Notes) -> None:
    async with open_runtime([add, balance, notes.find]) as runtime, runtime.open_session() as session:
        assert_type(await session.call("add", {"a": 1}), Result)
        assert_type(await session.run([Call("c1", "add", '{"a": 1}')]), list[Result])
        await session.call("add", timeout="5")  # type: ignore[arg-type]
