"""python -m benchmarks [SUITE...] [--chart FILE]. SHARDSQL_SERVER chooses the kind of server."""

import argparse
from pathlib import Path

from benchmarks import budget, chart, features, loading, peers, replicas, scale
from benchmarks.bench import BenchmarkEnvironment
from benchmarks.timing import print_table

SUITES = {
    "peers": peers,
    "features": features,
    "scale": scale,
    "budget": budget,
    "loading": loading,
    "replicas": replicas,
}

parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--chart", type=Path, help="where to draw the table of peers, as SVG")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"there is no suite '{unknown.pop()}'")

for name in options.suites or SUITES:
    with BenchmarkEnvironment() as bench:
        print(f"{SUITES[name].__doc__} ({bench.plain.run('SELECT VERSION()')[0][0]})\n")
        measurements = print_table(SUITES[name].run_suite(bench), SUITES[name].COLUMNS)
    if name == "peers" and options.chart:
        options.chart.write_text(
            chart.render_svg(measurements, (peers.FOUR_LIBRARIES, peers.HUNDRED_LIBRARIES, peers.SPIDER))
        )
