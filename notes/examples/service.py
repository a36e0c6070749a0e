"""A service on one machine or many: uploads in, charts out, and approvals that survive a deploy.

    pip install starlette uvicorn pandas matplotlib
    python notes/examples/service.py
    curl -T sales.csv localhost:8765/conversations/ann/files/sales.csv    # columns: month, amount
    curl localhost:8765/conversations/ann -d '{"prompt": "Chart my sales."}'
    curl -O localhost:8765/conversations/ann/files/chart.png
    curl localhost:8765/conversations/ann -d '{"prompt": "Refund my largest sale."}'
    curl localhost:8765/approvals                                         # restart the service, if you like
    curl localhost:8765/approvals/ID -d '{"approve": true}'

The journal is a file, unless you set JOURNAL=postgresql://... Then any number of machines can serve the same
conversations, if FILES is a folder that they share. A session is open only during a request.

The model is a script, and a real one would take its place. Anyone who can reach the port can read any
conversation and approve any refund, so add your own authentication.
"""

import asyncio
import os
import re
import shutil
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import uvicorn
from pydantic import BaseModel, Field, StrictBool, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from trio_tools import AnswerError, Call, CodeMode, Context, Denied, Timeouts
from trio_tools.aio import open_runtime, run_agent
from trio_tools.journal import Journal, SessionInUseError
from trio_tools.testing import ScriptedModel

JOURNAL = os.environ.get("JOURNAL", "service.db")
FILES = Path(os.environ.get("FILES", "service-files")).resolve()
MAX_UPLOAD = 20 * 2**20

# The tools, and the approval


async def refund(amount: float) -> str:
    """Refund a customer."""
    return f"Refunded {amount:g}."


async def approve(call: Call, ctx: Context) -> None:
    if call.name == "refund" and not await ctx.ask("Approve this refund?"):
        raise Denied("The manager said no.")


# The model

CHART = """
import matplotlib.pyplot as plt
import pandas as pd

pd.read_csv("sales.csv").plot.bar(x="month", y="amount")
plt.savefig("chart.png")
plt.close()
"""
REFUND = """
import pandas as pd

await tools.refund(amount=pd.read_csv("sales.csv")["amount"].max())
"""


def analyst(request):
    last = request.messages[-1]
    if last["role"] == "tool":
        return last["content"]
    return Call("call", "execute", {"code": REFUND if "refund" in last["content"].lower() else CHART})


# Conversations


class Prompt(BaseModel):
    prompt: str | None = Field(None, pattern=r"\S", max_length=100_000)
    """With none, the conversation goes on from where it stopped."""


class Decision(BaseModel):
    approve: StrictBool


async def converse(request, id, prompt=None):
    # With wait=False, a call that needs approval is parked in the journal, and the request ends.
    async with request.state.runtime.open_session(id, wait=False) as session:
        if prompt is None and not session.log.messages:
            raise HTTPException(422, "A new conversation needs a prompt.")
        result = await run_agent(session, request.state.model, prompt)
    approvals = [describe(question) for question in result.questions]
    return JSONResponse({"status": result.status, "answer": result.text, "approvals": approvals})


def describe(question):
    return {
        "id": question.id,
        "conversation": question.session_id,
        "tool": question.name,
        "arguments": question.arguments,
    }


async def ask(request):
    prompt = Prompt.model_validate_json(await request.body()).prompt
    return await converse(request, path_part(request, "id"), prompt)


async def list_approvals(request):
    return JSONResponse([describe(question) for question in await request.state.runtime.questions()])


async def decide(request):
    decision = Decision.model_validate_json(await request.body())
    runtime = request.state.runtime
    id = request.path_params["id"]
    conversations = {question.id: question.session_id for question in await runtime.questions()}
    if id not in conversations:
        raise HTTPException(404, "No call is waiting for this approval.")
    await runtime.answer(id, decision.approve)
    try:
        return await converse(request, conversations[id])
    except SessionInUseError:  # The answer is stored, and the conversation's next run finds it.
        return JSONResponse({"status": "answered"}, 202)


# Files


def path_part(request, name):
    """It becomes the name of a folder or a file, so it must be a plain one."""
    part = request.path_params[name]
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", part):
        raise HTTPException(422, f"The {name} may have only lower-case letters, digits and _.- in it.")
    return part


async def upload(request):
    file = FILES / path_part(request, "id") / path_part(request, "name")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_UPLOAD:
            raise HTTPException(413, f"A file may have {MAX_UPLOAD:,} bytes at most.")
    file.parent.mkdir(parents=True, exist_ok=True)
    await asyncio.to_thread(file.write_bytes, data)
    return Response(status_code=204)


async def download(request):
    file = FILES / path_part(request, "id") / path_part(request, "name")
    if not file.is_file():
        raise HTTPException(404, "There is no such file.")
    # As an attachment, so that a page that a program wrote cannot run on our origin.
    return FileResponse(file, filename=file.name)


# The application


@asynccontextmanager
async def lifespan(app):
    journal = Journal(JOURNAL)
    code_mode = CodeMode(packages=["pandas", "matplotlib"], workspace=lambda session: FILES / session.id)
    timeouts = Timeouts(approval=timedelta(days=7).total_seconds())
    async with open_runtime(
        [refund, code_mode], before=approve, timeouts=timeouts, journal=journal
    ) as runtime:
        for id in await journal.delete_sessions(older_than=timedelta(days=90)):
            await asyncio.to_thread(shutil.rmtree, FILES / id, ignore_errors=True)
        yield {"runtime": runtime, "model": ScriptedModel(analyst)}


def reply_with(status):
    return lambda request, error: JSONResponse({"error": str(error)}, status)


app = Starlette(
    lifespan=lifespan,
    routes=[
        Route("/conversations/{id}", ask, methods=["POST"]),
        Route("/conversations/{id}/files/{name}", upload, methods=["PUT"]),
        Route("/conversations/{id}/files/{name}", download),
        Route("/approvals", list_approvals),
        Route("/approvals/{id}", decide, methods=["POST"]),
    ],
    exception_handlers={
        ValidationError: reply_with(422),
        SessionInUseError: reply_with(409),
        AnswerError: reply_with(409),
    },
)

if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8765")))
