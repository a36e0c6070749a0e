"""The tools that the programs call, as plain functions that either side can wrap."""

from typing import Any

ORDERS = [
    {
        "id": n,
        "customer": n % 3 + 1,
        "total": n * 37 % 100 + 0.25,
        "status": ("open", "shipped", "shipped", "returned")[n % 4],
        "placed": f"2024-{n % 12 + 1:02}-{n + 1:02}",
    }
    for n in range(23)
]
CUSTOMERS = {1: "Acme", 2: "Büro Nord", 3: "Cobalt"}


class Refusal(Exception):
    """Each side turns this into its own `ToolError`."""


def add(a: int, b: int) -> int:
    return a + b


def echo(value: Any) -> Any:
    return value


def fail(message: str) -> None:
    raise Refusal(message)


def list_orders(cursor: int = 0, limit: int = 10) -> dict[str, Any]:
    end = cursor + limit
    return {"orders": ORDERS[cursor:end], "next": end if end < len(ORDERS) else None}


def get_customer(id: int) -> dict[str, Any]:
    if id not in CUSTOMERS:
        raise Refusal(f"no customer {id}")
    return {"id": id, "name": CUSTOMERS[id], "tags": ["new"] * (id % 2)}


FUNCTIONS = {
    "add": add,
    "echo": echo,
    "fail": fail,
    "shop.list_orders": list_orders,
    "shop.get_customer": get_customer,
}
