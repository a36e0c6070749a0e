"""An ASGI service: many conversations on one runtime, with server-sent events and approvals over HTTP.

    python notes/examples/service.py    # needs starlette and uvicorn
    curl -N localhost:8765/conversations/ann -d '{"prompt": "apple"}'
    curl localhost:8765/approvals/ID -d '{"approve": true}'    # the ID of an "approval" event
    curl localhost:8765/conversations/ann

A session is open only while a prompt is being answered, and the journal keeps its conversation in between.
Hanging up interrupts the run. The model is a script; one real `Model` could serve every session in the
same way. Anyone who can reach the port can read any conversation, so add your own authentication.
"""

import argparse
import asyncio
import json
import secrets
from contextlib import asynccontextmanager

import uvicorn
from pydantic import BaseModel, Field, StrictBool, ValidationError
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from trio_tools import Call, Denied, tool
from trio_tools.agent import read_conversation
from trio_tools.aio import open_runtime, run_agent
from trio_tools.journal import Journal, SessionInUseError
from trio_tools.testing import ScriptedModel


@tool(timeout=30, metadata={"needs_approval": True})
async def order(item: str) -> str:
    """Order an item."""
    if item == "unicorn":
        await asyncio.Event().wait()  # the warehouse never answers
    return f"Ordered one {item}."


def shop_assistant(request):
    last = request.messages[-1]
    return last["content"] if last["role"] == "tool" else Call("call", "order", {"item": last["content"]})


class Prompt(BaseModel):
    prompt: str = Field(pattern=r"\S", max_length=100_000)


class Decision(BaseModel):
    approve: StrictBool


class Run:
    """One prompt's run, as the ASGI response that streams it."""

    def __init__(self, request, prompt):
        self.service, self.id, self.prompt = request.state, request.path_params["id"], prompt
        self.unsent = asyncio.Queue()
        self.hung_up = False

    async def __call__(self, scope, receive, send):
        session = await self.service.runtime.start_session(
            self.id, before=self.approve, on_event=self.on_event
        )
        response = StreamingResponse(self.events(), media_type="text/event-stream")
        writer = asyncio.create_task(response.stream_response(send))
        watcher = asyncio.create_task(self.interrupt_on_disconnect(receive, session))
        try:
            async with session:
                result = await run_agent(
                    session,
                    self.service.model,
                    self.prompt,
                    between_steps=self.stop_if_hung_up,
                    on_text=lambda text: self.emit("text", text=text),
                    on_retry=lambda error: self.emit("retry"),
                )
            self.emit("ending", status=result.status, answer=result.text, error=result.error)
            self.unsent.put_nowait(None)
            await writer
        finally:
            writer.cancel()
            watcher.cancel()

    def emit(self, kind, **data):
        self.unsent.put_nowait(f"event: {kind}\ndata: {json.dumps(data)}\n\n")

    async def events(self):
        while event := await self.unsent.get():
            yield event

    def on_event(self, event):
        if event.kind in ("started", "finished"):
            self.emit("call", name=event.name, status=event.result.status if event.result else "started")

    async def interrupt_on_disconnect(self, receive, session):
        while (await receive())["type"] != "http.disconnect":
            pass
        self.hung_up = True
        session.interrupt()

    async def stop_if_hung_up(self, step):
        if self.hung_up:  # before the run began, when there was nothing to interrupt
            step.stop()

    async def approve(self, call, ctx):
        if not ctx.tool.metadata.get("needs_approval"):
            return
        id = secrets.token_urlsafe()  # only this client learns it
        decision = self.service.approvals[id] = asyncio.get_running_loop().create_future()
        try:
            self.emit("approval", id=id, name=call.name, arguments=call.arguments)
            with ctx.paused():  # a person's thinking time is not the call's
                if not await decision:
                    raise Denied("The user said no.")
        finally:
            del self.service.approvals[id]


async def ask(request):
    return Run(request, Prompt.model_validate_json(await request.body()).prompt)


async def show(request):
    async with request.state.runtime.open_session(request.path_params["id"]) as session:
        return JSONResponse(read_conversation(session))


async def decide(request):
    approved = Decision.model_validate_json(await request.body()).approve
    decision = request.state.approvals.get(request.path_params["id"])
    if decision is None or decision.done():
        return JSONResponse({"error": "No call is waiting for this approval."}, 404)
    decision.set_result(approved)
    return JSONResponse({"approved": approved})


def make_app(model, journal_path):
    @asynccontextmanager
    async def lifespan(app):
        async with open_runtime([order], journal=Journal(journal_path)) as runtime:
            yield {"runtime": runtime, "model": model, "approvals": {}}

    return Starlette(
        lifespan=lifespan,
        routes=[
            Route("/conversations/{id}", ask, methods=["POST"]),
            Route("/conversations/{id}", show),
            Route("/approvals/{id}", decide, methods=["POST"]),
        ],
        exception_handlers={
            ValidationError: lambda request, error: JSONResponse({"error": str(error)}, 422),
            SessionInUseError: lambda request, error: JSONResponse({"error": "A run is going on."}, 409),
        },
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8765)
    parser.add_argument("--journal", default="service.db")
    options = parser.parse_args()
    app = make_app(ScriptedModel(shop_assistant), options.journal)
    uvicorn.run(app, port=options.port, timeout_graceful_shutdown=5)
