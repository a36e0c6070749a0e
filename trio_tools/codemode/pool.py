"""Shares the sandboxes between sessions, and keeps a session's worker between its programs."""

from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field

import trio

from ..runtime import Context, Session
from ..scopes import frozen_time, open_plain_nursery
from .engine import Engine, Worker, WorkerError
from .limits import Options
from .workspace import Folder

# So one session may take three quarters of the slots, and the next three quarters of the rest.
_HELD_FOR_EACH_FREE = 3


@dataclass(eq=False)
class _Claim:
    """One program's wish for a slot, and then its hold on it."""

    owner: Session
    callers: tuple["_Claim", ...]
    """Those of the programs that are waiting for this one, through a tool or a sub-agent."""
    decided: trio.Event = field(default_factory=trio.Event)


_enclosing = ContextVar[tuple[_Claim, ...]]("trio_tools programs", default=())


class Slots:
    """Caps the programs that run at once. A session and its sub-agents are one, and leave others room."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._granted: set[_Claim] = set()
        self._held = Counter[Session]()
        self._queues: dict[Session, deque[_Claim]] = {}

    @asynccontextmanager
    async def hold(self, ctx: Context) -> AsyncIterator[None]:
        """Wait for a slot. Raise `WorkerError` if none could ever come free."""
        owner = ctx.session.root
        claim = _Claim(owner, _enclosing.get())
        token = _enclosing.set((*claim.callers, claim))
        queue = self._queues.setdefault(owner, deque())
        # A program that another is waiting for goes first, since its end frees two slots.
        if claim.callers:
            queue.appendleft(claim)
        else:
            queue.append(claim)
        try:
            self._share_out()
            if not claim.decided.is_set():
                with ctx.waiting_for("a sandbox"):
                    await claim.decided.wait()
            if claim not in self._granted:
                raise WorkerError(
                    f"No sandbox can come free: all {self._total} (max_workers) hold programs that are "
                    "waiting for this one, or for others like it.",
                    kind="sandbox_unavailable",
                )
            yield
        finally:
            _enclosing.reset(token)
            self._withdraw(claim)
            self._share_out()

    def _withdraw(self, claim: _Claim) -> None:
        if claim in self._granted:
            self._granted.remove(claim)
            self._held[claim.owner] -= 1
            if not self._held[claim.owner]:
                del self._held[claim.owner]
        elif not claim.decided.is_set():
            self._decide(claim)

    def _share_out(self) -> None:
        while len(self._granted) < self._total:
            owners = list(filter(self._may_take, self._queues))
            if not owners:
                break
            claim = self._queues[min(owners, key=self._held.__getitem__)][0]
            self._granted.add(claim)
            self._held[claim.owner] += 1
            self._decide(claim)
        if len(self._granted) == self._total and all(map(self._is_stuck, self._held)):
            self._decide(self._queues[next(iter(self._held))][0])

    def _may_take(self, owner: Session) -> bool:
        held = self._held[owner]
        left = self._total - len(self._granted) - 1
        return not held or held < _HELD_FOR_EACH_FREE * left or self._is_stuck(owner)

    def _is_stuck(self, owner: Session) -> bool:
        """Whether each of its running programs is waiting for one that has no slot."""
        blocked: set[_Claim] = set()
        for claim in self._queues.get(owner, ()):
            if not claim.callers:
                break
            blocked.update(claim.callers)
        return len(blocked & self._granted) >= self._held[owner]

    def _decide(self, claim: _Claim) -> None:
        queue = self._queues.pop(claim.owner)
        queue.remove(claim)
        if queue:  # to the back, so that sessions which hold as many take turns
            self._queues[claim.owner] = queue
        claim.decided.set()


@dataclass(eq=False)
class KeptState:
    """Stands for one session's variables, which live in its worker."""

    lost_because: str | None = None
    """Why they are gone, until the model has been told."""
    closed: bool = False


class Pool:
    """The workers. One that only keeps variables holds no slot, and gives way to a program that has one."""

    def __init__(self, engine: Engine, nursery: trio.Nursery, options: Options) -> None:
        self.slots = Slots(options.max_workers)
        self._engine = engine
        self._nursery = nursery
        self._max_workers = options.max_workers
        self._idle_timeout = options.idle_timeout
        self._in_use = 0
        self._idle: dict[KeptState, tuple[Worker, trio.CancelScope]] = {}  # the longest idle comes first

    @property
    def size(self) -> int:
        return self._in_use + len(self._idle)

    async def take(self, folder: Folder | None, state: KeptState | None = None) -> Worker:
        """Return the worker that has `state`, or a fresh one. It must then go to `keep` or `discard`."""
        self._in_use += 1
        try:
            if state in self._idle:
                if self._idle[state][0].is_alive:
                    return self._wake(state)
                await self._release(state, "their sandbox was ended from outside")
            while self._idle and self.size > self._max_workers:
                await self._release(next(iter(self._idle)), "their sandbox was needed for another session")
            with frozen_time():
                return await self._engine.new_worker(folder)
        except BaseException:
            self._in_use -= 1
            raise

    async def discard(self, worker: Worker) -> None:
        self._in_use -= 1
        with frozen_time():
            await worker.aclose()

    def keep(self, state: KeptState, worker: Worker) -> None:
        self._in_use -= 1
        scope = trio.move_on_at(trio.current_time() + (0 if state.closed else self._idle_timeout))
        self._idle[state] = worker, scope
        self._nursery.start_soon(self._release_when_idle, state, worker, scope)

    @asynccontextmanager
    async def open_state(self) -> AsyncIterator[KeptState]:
        state = KeptState()
        try:
            yield state
        finally:
            state.closed = True
            if state in self._idle:
                await self._release(state, "their session was closed")

    def _wake(self, state: KeptState) -> Worker:
        worker, scope = self._idle.pop(state)
        scope.cancel()
        return worker

    async def _release(self, state: KeptState, why: str) -> None:
        state.lost_because = why
        with frozen_time():
            await self._wake(state).aclose()

    async def _release_when_idle(self, state: KeptState, worker: Worker, scope: trio.CancelScope) -> None:
        try:
            with scope:
                await trio.sleep_forever()
        finally:
            if self._idle.get(state) == (worker, scope):
                await self._release(state, f"their sandbox was idle for {self._idle_timeout:g} s")


@asynccontextmanager
async def open_pool(engine: Engine, options: Options) -> AsyncIterator[Pool]:
    """Raise `RuntimeError` if no worker can be had, so that the host learns it before a model does."""
    async with AsyncExitStack() as exits:
        try:
            await exits.enter_async_context(engine)
            nursery = await exits.enter_async_context(open_plain_nursery())
            pool = Pool(engine, nursery, options)
            access = options.access
            async with access.open_folder(None) if access.has_files else nullcontext() as folder:
                await pool.discard(await pool.take(folder))
        except WorkerError as error:
            raise RuntimeError(str(error)) from error.__cause__
        yield pool
        nursery.cancel_scope.cancel()
