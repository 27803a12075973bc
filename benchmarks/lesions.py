"""Evaluates non-nodule lesions, such as scars, as negatives. LUNA16 excludes them, so no CPM counts them.

    python benchmarks/lesions.py non_nodules.csv release excluded.csv released.csv
    python benchmarks/lesions.py non_nodules.csv count --data=shards --reducer=nodule_sieve --reducer=my_run

`release` copies a table of excluded findings without the lesions, so that training mines them like any false positive.
`count` prints how many lesions in the validation subsets each reducer reports, at its own default threshold.
"""

import argparse
from pathlib import Path

import pandas as pd
from validation import VALIDATION_SUBSETS

from keras_nodules import cad, data, metrics, tables, zoo

_DIAMETER_MM = 10


def count_reported_lesions(lesions: pd.DataFrame, shards: data.Shards, reducer: str) -> str:
    """Returns a line with the number of `lesions` that the cascade with `reducer` reports as findings."""
    cascade, reported_count, total_count = cad.load(zoo.DEFAULT_DETECTOR, reducer, None, None), 0, 0
    for shard in shards:
        spheres = lesions.loc[lesions["seriesuid"] == shard.id, tables.SPHERE].to_numpy(float)
        if len(spheres):
            rows = cascade.detect_candidates(shard.read_scan(), shard.lungs)
            positions = rows[[cascade.calibration(score) >= cascade.threshold for score in rows[:, 4]], :3]
            hits = tables.match_hits(positions[tables.match_hits(positions, shard.nodules) < 0], spheres)
            reported_count, total_count = reported_count + len(set(hits[hits >= 0])), total_count + len(spheres)
    return f"{reducer} reports {reported_count} of {total_count}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lesions", help="a table of positions")
    commands = parser.add_subparsers(dest="command", required=True)
    release_parser, count_parser = commands.add_parser("release"), commands.add_parser("count")
    release_parser.add_argument("excluded")
    release_parser.add_argument("output", type=Path)
    count_parser.add_argument("--data", action="append", required=True, help="a directory of shards")
    count_parser.add_argument("--reducer", action="append", required=True, help="a zoo name or a run directory")
    options = parser.parse_args()
    lesions = tables.read_candidates(options.lesions).assign(diameter_mm=_DIAMETER_MM)
    if options.command == "release":
        excluded = tables.read_excluded(options.excluded)
        tables.write(excluded[~metrics.compute_hit_mask(excluded, lesions)], options.output)
    else:
        shards = data.Shards.open(options.data).select(VALIDATION_SUBSETS)
        for reducer in options.reducer:
            print(count_reported_lesions(lesions, shards, reducer), flush=True)


if __name__ == "__main__":
    main()
