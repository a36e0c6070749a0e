"""A function that a worker process can import."""


def double(number: int) -> int:
    return 2 * number
