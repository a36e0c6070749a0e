"""Tools in, chart out: a program fetches sales, sums them with pandas, and shows a chart.

    pip install pandas matplotlib
    python notes/examples/sales_chart.py

It leaves `totals.csv` and `chart.png` in the folder `report`.
"""

import trio

from trio_tools import CodeMode, open_runtime

# As a model would write it.
PROGRAM = """
import matplotlib.pyplot as plt
import pandas as pd

regions = await asyncio.gather(*[tools.sales(region) for region in ("north", "south")])
sales = pd.concat(map(pd.DataFrame, regions))
totals = sales.pivot_table(index="quarter", columns="region", values="amount", aggfunc="sum")
totals.to_csv("totals.csv")
totals.plot.bar(title="Sales by quarter", rot=0)
plt.show()
totals
"""


async def sales(region: str) -> list[dict]:
    """A region's sales, a row for each month. The figures are made up."""
    step = {"north": 7, "south": 12}[region]
    return [{"region": region, "quarter": f"Q{n // 3 + 1}", "amount": 90 + n * step} for n in range(12)]


async def main() -> None:
    code_mode = CodeMode(packages=["pandas", "matplotlib"], workspace="report")
    async with open_runtime([sales, code_mode]) as runtime, runtime.open_session() as session:
        result = await session.call("execute", {"code": PROGRAM})
    print(result.text)
    await trio.Path("report/chart.png").write_bytes(result.images[0].data)


if __name__ == "__main__":
    trio.run(main)
