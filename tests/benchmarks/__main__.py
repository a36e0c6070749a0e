"""Print every benchmark's figures: python -m tests.benchmarks [AREA ...]"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

AREAS = sorted(
    path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef measure(" in path.read_text()
)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def row(figure):
    peer = ratio = ""
    if figure.peer_value is not None:
        peer = f"{figure.peer} {number(figure.peer_value)} {figure.unit}"
        ratio = f"{figure.value / figure.peer_value:.2f}x"
    return f"| {figure.name} | {number(figure.value)} {figure.unit} | {peer} | {ratio} |"


def report(area):
    print(f"\n### {area}\n\n| Work | trio_tools | Peer | Ratio |\n|---|---|---|---|", flush=True)
    for figure in importlib.import_module(f"tests.benchmarks.{area}").measure():
        print(row(figure), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(AREAS))
    areas = parser.parse_args().areas or AREAS
    if unknown := set(areas) - set(AREAS):
        parser.error(f"no such area: {', '.join(unknown)}")
    if len(areas) == 1:
        report(areas[0])
        return
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores", flush=True)
    for area in areas:  # each in a fresh process, so that one's heap does not slow the next
        subprocess.run([sys.executable, "-m", "tests.benchmarks", area], check=True)


if __name__ == "__main__":
    main()
