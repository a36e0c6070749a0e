"""Installed packages in the sandbox: what can be imported, charts, and the usual limits."""

import decimal
import io
import os
import random
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import trio

from tests.codemode.harness import ending_of, needs_landlock, open_programs, run_once, value_of
from tests.codemode.programs import corpus

PACKAGES = ["pandas", "numpy", "matplotlib", "openpyxl", "yaml", "scipy"]
NATIVE = ["pyarrow", "duckdb", "polars", "sklearn", "seaborn", "xlsxwriter"]

pytestmark = [
    needs_landlock,
    pytest.mark.skipif(not all(map(find_spec, PACKAGES + NATIVE)), reason="needs the analysis packages"),
]


async def test_only_the_named_packages_and_what_they_need_can_be_imported_or_read():
    async with open_programs(packages=["pandas"]) as run:
        assert "these packages: pandas;" in run.session.tools[0].description
        assert (await run("import numpy.polynomial, dateutil.rrule")).ok
        for program in ("import trio", "import yaml", "import pandas\npandas.DataFrame().to_excel('a.xlsx')"):
            assert "these packages are here: pandas." in (await run(program)).error.message
        for path in (trio.__file__, os.path.dirname(os.path.dirname(trio.__file__))):
            assert "PermissionError" in (await run(f"import os\nos.open({path!r}, 0)")).error.message
        assert "PermissionError" in (await run("import pandas\nopen(pandas.__file__, 'a')")).error.message


async def test_each_program_starts_afresh_with_its_own_random_numbers():
    program = """
        import random, numpy as np
        np.marks = getattr(np, "marks", 0) + 1
        [np.marks, np.random.rand(), np.random.default_rng().random(), random.random()]
    """
    async with open_programs(packages=["numpy"]) as run:
        marks, *draws = zip(*[value_of(await run(program)) for _ in range(4)], strict=True)
    assert (marks, [len(set(each)) for each in draws]) == ((1, 1, 1, 1), [4, 4, 4])


async def test_a_packages_own_generator_is_seeded_for_each_program_unless_it_has_a_seed(
    tmp_path, monkeypatch
):
    source = "import random\nfair, loaded = random.Random(), random.Random()\nloaded.seed(7)"
    await trio.Path(tmp_path / "dice.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    program = "import dice\n[dice.fair.random(), dice.loaded.random()]"
    async with open_programs(packages=["dice"]) as run:
        fair, loaded = zip(*[value_of(await run(program)) for _ in range(3)], strict=True)
    assert (len(set(fair)), set(loaded)) == (3, {random.Random(7).random()})


async def test_a_replay_draws_the_same_bytes_whatever_generators_packages_have(tmp_path, monkeypatch):
    await trio.Path(tmp_path / "dice.py").write_text("import random\nfair = random.Random()")
    await trio.Path(tmp_path / "cards.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    one_seed = SimpleNamespace(token_hex=lambda size: "00" * size)
    monkeypatch.setattr("trio_tools.codemode.cpython.process.secrets", one_seed)
    program = "import random, uuid\n[random.random(), uuid.uuid4()]"
    first, second = [value_of(await run_once(program, packages=[name])) for name in ("dice", "cards")]
    assert first == second


async def test_a_folder_that_an_upgrade_left_empty_is_passed_over(tmp_path, monkeypatch):
    await trio.Path(tmp_path / "gone-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert value_of(await run_once("import yaml\nyaml.safe_load('1')", packages=["yaml"])) == 1


async def test_limits_stalls_and_kept_state_hold_under_a_virtual_clock(autojump_clock):
    options = {"keep_state": True, "timeout": 50, "memory": 200 * 2**20}
    async with open_programs(packages=["pandas"], **options) as run:
        made = await run("import pandas as pd\ndf = pd.DataFrame({'a': [1, 2]})\nawait tools.slow(7)")
        assert (made.status, made.elapsed) == ("ok", 7)
        assert ending_of(await run("await asyncio.Event().wait()")) == ("stalled", "stalled", 1)
        assert value_of(await run("[df, await tools.echo(df)]")) == [[{"a": 1}, {"a": 2}]] * 2
        late = await run("await tools.slow(99)")
        assert (late.status, late.elapsed) == ("timeout", 50)
        assert ending_of(await run("import numpy\nnumpy.ones(10**8)")) == ("failed", "memory_limit", 2)
    endless = "import numpy\nwhile True: numpy.eye(200) @ numpy.eye(200)"
    spin = await run_once(endless, packages=["numpy"], compute_time=0.5, **options)
    assert (*ending_of(spin), spin.elapsed) == ("timeout", "compute_limit", 2, 0)


async def test_packages_with_threads_run_under_a_virtual_clock_and_their_tables_cross(autojump_clock):
    program = """
        import duckdb, polars as pl, pyarrow.parquet as pq
        pl.DataFrame({"k": ["a", "a"], "n": [1, 2]}).write_parquet("two.parquet")
        totals = pl.scan_parquet("two.parquet").group_by("k").sum().collect_async()
        totals, _ = await asyncio.gather(totals, tools.slow(7))
        [totals, pq.read_table("two.parquet", columns=["n"]), duckdb.sql("select 9.50 + 100.25 as sum")]
    """
    async with open_programs(packages=["duckdb", "polars", "pyarrow"], keep_state=True) as run:
        for _ in range(2):
            result = await run(program)
            expected = [[{"k": "a", "n": 3}], [{"n": 1}, {"n": 2}], [{"sum": decimal.Decimal("109.75")}]]
            assert (value_of(result), result.elapsed) == (expected, 7)
        assert ending_of(await run("await asyncio.Event().wait()")) == ("stalled", "stalled", 1)


@pytest.mark.slow
async def test_what_seaborn_and_sklearn_draw_is_one_picture():
    programs = [
        "import pandas, seaborn\nseaborn.pairplot(pandas.DataFrame({'a': [1, 2]}))",
        "import seaborn.objects as so\nso.Plot(x=[1, 2], y=[1, 2]).add(so.Dot())",
        "from sklearn import metrics\nmetrics.ConfusionMatrixDisplay.from_predictions([1, 0], [1, 1])",
        "import pandas, matplotlib.pyplot as plt\nplt.figure(); pandas.DataFrame([1]).plot(); plt.show()",
    ]
    async with open_programs(packages=["seaborn", "sklearn"]) as run:
        for program in programs:
            result = await run(program)
            assert (result.status, len(result.images)) == ("ok", 1), result.text


@pytest.mark.slow
async def test_figures_and_images_are_attached():
    from PIL import Image

    async def size_of(png: bytes) -> tuple[int, int]:
        return Image.open(io.BytesIO(png)).size

    counts = {
        "plt.plot([1, 2]); plt.show(); plt.bar([1], [2]); plt.show(); plt.show()": 2,
        "plt.plot([1, 2]); plt.show(); 1 / 0": 1,
        "fig, ax = plt.subplots(); plt.show(); fig": 1,
        "{'chart': plt.figure(), 'n': 1}": 1,
        "plt.subplots(2, 2)": 1,
        "plt.hist([1, 2, 2])": 1,
        "plt.title('only a title')": 1,
        "plt.plot([1, 2]); plt.savefig('a.png')": 1,
        "plt.plot([1, 2]); plt.savefig('a.png'); plt.close()": 0,
        "plt.figure(); plt.subplots(); plt.show()": 1,
        "plt.plot([1, 2]); plt.tight_layout()": 1,
        "plt.plot([1, 2]); plt.figure(); plt.plot([2, 1]); 1 / 0": 2,
        "plt.imshow([[1, 2]]); plt.colorbar()": 1,
        "plt.subplots()[0].show()": 1,
        "Image.new('CMYK', (4, 4)).show()": 1,
        "for n in range(25): Image.new('L', (4, 4), n).show()": 20,
    }
    imports = "import matplotlib.pyplot as plt\nfrom PIL import Image\n"
    async with open_programs(size_of, packages=["matplotlib"]) as run:
        for program, count in counts.items():
            result = await run(imports + program)
            assert (len(result.images), result.ok) == (count, "1 / 0" not in program), result.text
            assert all(Image.open(io.BytesIO(each.data)).format == "PNG" for each in result.images)
        undrawable = await run(imports + r"plt.title(r'$\nonsense$'); 1")
        assert (undrawable.value, undrawable.images) == (1, ())
        assert "could not be drawn" in undrawable.warnings[0]
        large = await run(f"{imports}Image.new('RGB', (5000, 2500))")
        assert (await size_of(large.images[0].data), large.value) == ((2000, 1000), repr(large.images[0]))
        passed = await run(f"{imports}await tools.size_of(Image.new('RGB', (3000, 2)))")
        assert (value_of(passed), passed.images) == ([3000, 2], ())


async def test_a_kept_figure_is_shown_once():
    async with open_programs(packages=["matplotlib"], keep_state=True) as run:
        drawn = await run("import matplotlib.pyplot as plt\nfigure = plt.subplots()[0]")
        assert [len(each.images) for each in (drawn, await run("1"), await run("figure"))] == [1, 0, 1]


async def test_a_module_of_the_hosts_gets_its_data_and_lazy_parts_but_not_its_neighbours(
    tmp_path, monkeypatch
):
    (tmp_path / "mine").mkdir()
    for name, text in {
        "mine/__init__.py": "",
        "mine/lazy.py": "n = 1",
        "mine/data": "2",
        ".env": "x",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    async with open_programs(packages=["mine"]) as run:
        program = (
            "import importlib.resources as r, mine.lazy\n[mine.lazy.n, (r.files(mine) / 'data').read_text()]"
        )
        assert value_of(await run(program)) == [1, "2"]
        assert "PermissionError" in (await run(f"open({str(tmp_path / '.env')!r})")).error.message
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_such_package", "'no_such_package' cannot be found"),
        ("pyyaml", "as it is imported: 'yaml'"),
        ("yaml.absent", "'yaml.absent' could not be imported"),
    ],
)
async def test_a_missing_package_is_named_at_opening(name, cause):
    with pytest.raises(RuntimeError, match=cause):
        await run_once("1", packages=[name])


@pytest.mark.slow
def test_the_example_makes_its_report(tmp_path):
    example = corpus.FOLDER.parents[2] / "notes" / "examples" / "sales_chart.py"
    printed = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    assert "'totals.csv'" in printed
    assert "Q1,291,306" in (tmp_path / "report" / "totals.csv").read_text()
    assert (tmp_path / "report" / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_command_line_takes_packages_and_folders(tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("n: 21")
    program = f"import yaml\nopen('twice', 'w').write(str(2 * yaml.safe_load(open({str(settings)!r}))['n']))"
    options = ["--package", "yaml", "--workspace", "out", "--read-only", "settings.yaml"]
    command = [sys.executable, "-m", "trio_tools", "run", "-", *options]
    subprocess.run(command, input=program, text=True, cwd=tmp_path, check=True)
    assert (tmp_path / "out" / "twice").read_text() == "42"


@pytest.mark.slow
def test_the_command_line_says_what_it_did_not_keep():
    program = "from PIL import Image\nimage = Image.new('L', (1, 1))\nimage.save('a.png')\nimage.show()"
    command = [sys.executable, "-m", "trio_tools", "run", "-", "--package", "PIL"]
    said = subprocess.run(command, input=program, text=True, capture_output=True, check=True).stderr
    assert "--workspace keeps them" in said
    assert "--json includes them" in said
