"""Speed and peak memory beside TRL and transformers, on the same work. docs/performance.md has the method.

make peers
python -m benchmarks.speed --pairs FILE --rankings FILE --questions FILE [ROW ...]
"""

import argparse

from benchmarks.speed.measure import measure
from benchmarks.speed.work import ROWS, SPOT_CHECKS, with_data

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}; also: {' '.join(SPOT_CHECKS)}")
parser.add_argument("--pairs", help="comparisons, whose prompts also serve PPO and sampling")
parser.add_argument("--rankings", help="comparisons of four replies or more")
parser.add_argument("--questions", help="questions with their answers")
parser.add_argument("--tune", action="store_true", help="try all of the peer's settings, and not only its best known")
parser.add_argument("--alone", action="store_true", help="time only rlhf")
options, known = parser.parse_args(), ROWS | SPOT_CHECKS
for row in (rows := options.rows or list(ROWS)):
    if row not in known or not getattr(options, known[row].source):
        parser.error(f"{row} needs --{known[row].source}" if row in known else f"there is no row {row}")
ran = [
    measure(row, with_data(known[row], getattr(options, known[row].source)), options.tune, not options.alone)
    for row in rows
]
raise SystemExit(not all(ran))
