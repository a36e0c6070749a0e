"""What the model is told of Monty's Python. The tests check each claim against Monty itself."""

MODULES = (
    "asyncio base64 binascii bisect collections colorsys copy csv dataclasses datetime decimal fnmatch "
    "functools hashlib itertools json keyword math os.path pathlib random re statistics sys time tomllib "
    "typing unicodedata"
)
MISSING_BUILTINS = "ascii bytearray callable dir exit globals super vars"
MISSING_MEMBERS = "sys.exit collections.OrderedDict dataclasses.asdict typing.TypedDict typing.NamedTuple"
ASYNCIO = "gather create_task wait sleep run"

LANGUAGE_NOTES = (
    "This is a subset of Python. It has no `yield`, `del`, `async with`, `async for`, `except*`, decorators "
    "on methods (`@property`), subclasses of exceptions or of built-in types, or ordering by `__lt__`. "
    "Methods are not values: write `key=lambda k: d[k]`, not `key=d.get` or `str.lower`. An exception takes "
    "one string. Classes cannot define `__bool__`, `__len__` or `__getattr__`. `re.sub` takes no function.",
    "Sets keep insertion order, and `__del__` never runs.",
    f"Missing built-ins: {MISSING_BUILTINS}. Also missing: {MISSING_MEMBERS}.",
    f"The only modules, some of them partial: {MODULES}. Local time is UTC.",
    f"`asyncio` has only: {ASYNCIO}. Tasks cannot be cancelled, and `gather` has no `return_exceptions`: "
    "catch errors inside an `async def` instead.",
    "A failed call raises `ToolError`, or its subclasses `ToolTimeoutError` and `Denied`.",
    "Arguments and the program's value leave as JSON: tuples and sets become lists, dates and decimals text.",
)
