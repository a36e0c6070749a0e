"""What the host, the fork server and the workers agree on."""

import struct

# Host to fork server: a verb and a worker's number, with descriptors attached.
ORDER = struct.Struct("!cQ")
FORK = b"F"  # with the worker's channel and its output pipe
FORK_SPARE = b"S"  # the same, but there is time to warm it up
KILL = b"K"  # optionally with a socket, which gets the exit status once the worker is gone
PAUSE = b"P"
CONTINUE = b"C"
LOCATE = b"L"  # has the worker send PLACE and exit

# Between the host and a worker: a kind and a length, then that many bytes.
HEADER = struct.Struct("!cQ")
READY = b"R"  # worker: its process id, or why it could not be confined
STEP = b"S"  # worker: [calls, cancelled, wake_at, ending, warnings]
NEED = b"N"  # worker: ["module" or "zone" or "zones", name]
PLACE = b"W"  # worker: the line that the program is at, or null
PICTURE = b"I"  # worker: a PNG to attach to the result
CLOCK = b"T"  # worker: its readings of the clock in this turn, just before a STEP
ENTER = b"e"  # host: this byte alone, with the workspace's descriptor. With files, it comes before READY.
TURNS = b"t"  # host: a list of turns, each of which gets a STEP. Only a replay has more than one.
FOUND = b"f"  # host: what was needed, marshalled

# A turn is [now, date, frozen, news, readings of the clock to replay]. The news in a program's first turn is
# [source, tool paths, function names, keywords by tool path, seed]. Later it is [[id, failure, value], ...],
# where the value of a failure is [message, value].

MAX_FRAME = 16 * 2**20
MAX_VALUE = MAX_FRAME - 2**20  # leaves room for the rest of a step
MAX_CALLS_IN_STEP = 1000

OUT_OF_MEMORY = 71  # the exit status of a worker with too little memory left to say so
