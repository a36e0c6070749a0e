"""Whatever bytes a worker sends, the host gets a frame or a clear error, in bounded memory."""

import contextlib
import functools
import json
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_tools.codemode.cpython.frames import FrameReader, parse_need, parse_place, parse_step
from trio_tools.codemode.cpython.polling import Polling
from trio_tools.codemode.cpython.worker import wire
from trio_tools.codemode.engine import Raised, Returned, Stalled, WorkerError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
frames = st.tuples(st.sampled_from([wire.STEP, wire.NEED, wire.READY, wire.PLACE]), st.binary(max_size=60))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
data = st.recursive(
    scalars, lambda x: st.lists(x, max_size=5) | st.dictionaries(st.text(max_size=3), x), max_leaves=6
)

RAISED = {"kind": "parse_error", "type": "E", "message": "m", "line": 1, "name": "n", "failure": "f"}
ENDINGS = [
    None,
    {"raised": RAISED},
    {"returned": {"value": 1, "assigned": "x"}},
    {"stalled": {"waits": [[1, "w"]]}},
]


def encoded(kind, payload):
    return wire.HEADER.pack(kind, len(payload)) + payload


def read_all(stream, chunk_size):
    reader = FrameReader()
    for start in range(0, len(stream), chunk_size):
        reader.feed(stream[start : start + chunk_size])
        while frame := reader.next_frame():
            yield frame


@seeded
@given(st.lists(frames, max_size=5), st.integers(1, 80))
def test_frames_survive_any_chunking(sent, chunk_size):
    assert list(read_all(b"".join(encoded(*frame) for frame in sent), chunk_size)) == sent


@seeded
@given(
    st.lists(frames.map(lambda frame: encoded(*frame)) | st.binary(max_size=20), max_size=6),
    st.integers(1, 80),
)
def test_any_bytes_give_frames_that_were_sent_or_a_worker_error(pieces, chunk_size):
    stream, read = b"".join(pieces), b""
    with contextlib.suppress(WorkerError):
        for kind, payload in read_all(stream, chunk_size):
            read += encoded(kind, payload)
            for parse in (parse_step, parse_need, parse_place):
                with contextlib.suppress(WorkerError):
                    parse(payload)
    assert stream.startswith(read)


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [slot for key in keys for slot in [(value, key), *slots(value[key])]]


@settings(seeded, max_examples=400)
@given(st.sampled_from(ENDINGS), st.integers(0, 100), data)
def test_a_step_with_any_part_replaced_is_well_typed_or_refused(ending, where, replacement):
    message = json.loads(json.dumps([[[1, "tools.a", [2], {"b": 3}, 4]], [5], 6.0, ending, [[7, "warning"]]]))
    container, key = slots(message)[where % len(slots(message))]
    container[key] = replacement
    try:
        step = parse_step(json.dumps(message).encode())
    except WorkerError:
        return
    for call in step.calls:
        assert list(map(type, call[:4])) == [int, str, list, dict]
    assert all(type(id) is int for id in step.cancelled)
    assert step.wake_at is None or math.isfinite(step.wake_at)
    assert isinstance(step.ending, Returned | Raised | Stalled | None)
    if isinstance(step.ending, Raised):
        assert isinstance(step.ending.message, str)
        assert isinstance(step.ending.line, int | None)
    assert all(isinstance(remark.text, str) for remark in step.warnings)


def test_a_worker_that_is_always_slow_is_seldom_polled():
    polling, polled_in = Polling(), set()
    for turn in range(1000):
        polling.wait_briefly(functools.partial(polled_in.add, turn))
    assert 0 < len(polled_in) < 10


def test_a_long_frame_is_refused_from_its_header():
    for kind, size in [(wire.STEP, wire.MAX_FRAME + 1), (wire.NEED, 5000), (b"?", 0)]:
        with pytest.raises(WorkerError):
            list(read_all(wire.HEADER.pack(kind, size), 100))


@pytest.mark.parametrize(
    "template",
    [b"[[%b],[],null,null,[]]", b"[[],[%b],null,null,[]]", b"[[],[],null,null,[%b]]", b"[%b]"],
)
def test_a_frame_of_many_faults_is_refused_without_listing_them(template):
    payload = template % b",".join([b'"x"'] * 500_000)
    tracemalloc.start()
    try:
        with pytest.raises(WorkerError):
            parse_step(payload)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(payload)
    finally:
        tracemalloc.stop()
