"""Values of other packages. They are slow to import, so only the tests that use them do."""

import datetime
from decimal import Decimal

import duckdb
import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def sales():
    return pd.DataFrame({"city": ["a", "b", "a"], "year": [1, 1, 2], "total": [1.5, None, 2.0]})


SALES = [
    {"city": "a", "year": 1, "total": 1.5},
    {"city": "b", "year": 1, "total": None},
    {"city": "a", "year": 2, "total": 2.0},
]


TABLES = [
    (lambda: [np.int64(3), np.bool_(True), np.float32(0.5), np.longdouble(1)], [3, True, 0.5, 1.0]),
    (lambda: {np.int64(1): np.arange(4).reshape(2, 2)}, {"1": [[0, 1], [2, 3]]}),
    (lambda: np.array(["2024-01-02", "NaT"], "datetime64[ns]"), ["2024-01-02T00:00:00", None]),
    (lambda: np.array([(1, "a")], [("n", "i4"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    (lambda: pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
    (lambda: {"sales": sales()}, {"sales": SALES}),
    (lambda: sales()[1:], [{"index": n, **SALES[n]} for n in (1, 2)]),
    (lambda: sales().set_index(["city", "year"]), SALES),
    (lambda: sales().set_index(["city", "year"]).total, SALES),
    (lambda: sales().groupby("city").agg({"total": ["sum"]})[:1], [{"city": "a", "total.sum": 3.5}]),
    (lambda: sales().total, [1.5, None, 2.0]),
    (lambda: sales().city.value_counts(), {"a": 2, "b": 1}),
    (lambda: pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": n} for n in (1, 2)]),
    (lambda: pd.Series([5, 5, 7]).value_counts(), {"5": 2, "7": 1}),
    (lambda: [sales().columns, sales().city.unique()], [["city", "year", "total"], ["a", "b"]]),
    (lambda: [pd.NaT, pd.NA, pd.Timestamp("2024-01-02")], [None, None, "2024-01-02T00:00:00"]),
    (lambda: pd.Series([1], pd.PeriodIndex(["2024-01"], freq="M")), {"2024-01": 1}),
    (lambda: pd.Series([1], pd.DatetimeIndex(["2024-01-02"])), {"2024-01-02T00:00:00": 1}),
    (lambda: pd.cut(pd.Series([1]), [0, 2]), ["(0, 2]"]),
    (lambda: pd.DataFrame({"n": pd.array([1, None], "Int64")}), [{"n": 1}, {"n": None}]),
    (lambda: sales().astype({"city": "category"}).dtypes[:2], {"city": "category", "year": "int64"}),
    (pd.DataFrame, []),
    (lambda: pd.DataFrame(index=range(2)), [{}, {}]),
    (lambda: duckdb.connect().sql("select 1 id, 'x' as name"), [{"id": 1, "name": "x"}]),
    (lambda: [pl.DataFrame(SALES), pl.Series([1, None])], [SALES, [1, None]]),
    (lambda: pa.table([[1], [2]], names=["id", "id"]), [{"id": 1, "id.1": 2}]),
    (lambda: [pa.array([1]), pa.chunked_array([[2]]), pa.scalar(3)], [[1], [2], 3]),
]
ODD = [
    (np.ones((1, 2)).view(np.matrix), [[1, 1]]),
    (np.zeros(0), []),
]
NUMBERS = [
    (pd.DataFrame({"price": [Decimal("9.50")]}), [{"price": Decimal("9.50")}]),
    ([mpmath.mpf("0.5"), mpmath.mpc(1, 2)], [0.5, 1 + 2j]),
    ([pd.Timedelta(minutes=9), np.timedelta64(540, "s")], [datetime.timedelta(minutes=9)] * 2),
]
REFUSED = [
    pd.DataFrame({"a": [iter([1])]}),
    np.broadcast_to(0, (10**6, 10**6)),
    [np.zeros(10**5)] * 10**5,
]
