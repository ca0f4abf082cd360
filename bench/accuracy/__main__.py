"""Runs accuracy experiments and prints their tables: python -m bench.accuracy NAME ..."""

import argparse
from pathlib import Path

from bench.accuracy import (
    balancing,
    comparison,
    delayed,
    effects,
    estimates,
    icu,
    race,
    risks,
    search,
    sizes,
    trials,
)
from bench.accuracy.runs import Runner

EXPERIMENTS = {
    x.__name__: x
    for x in (
        comparison.floor,
        comparison.paper,
        comparison.tumour,
        comparison.baselines,
        comparison.semisynthetic,
        comparison.ablations,
        race.race,
        icu.icu,
        balancing.balancing,
        effects.feedback,
        effects.confidence,
        delayed.delayed,
        search.search,
        sizes.sizes,
        risks.cohort,
        risks.natural,
        estimates.coverage,
        trials.trials,
        estimates.robustness,
        estimates.sensitivity,
        estimates.small,
    )
}
# Printed under an experiment's tables at full size, for the reader to hold them against.
TARGETS = {
    "paper": "each score within two published standard deviations of the published mean",
    "feedback": "over five seeds, a bias of the defaults of at most 3% on the linear system (8% at "
    "12 steps), 5% on the non-linear one, 14% with poor overlap, and 8% on the other two",
    "semisynthetic": "over eight seeds, the defaults' error at τ = 10 at most CRN's and EDCT's",
    "delayed": "on each of five seeds, a bias of the defaults of at most 5% on the linear system "
    "(10% without a horizon), 10% on the lasting one, and 12% on the other three",
    "cohort": "each mean within 0.02 of the truth at every step",
    "natural": "a distance of at most 0.01",
    "coverage": "90 to 99% held for the linear system and the cohort, at least 90% with no effect, "
    "and the same within chance for the rule and the shifts",
    "trials": "92 to 98% covered; with ample followers, within 3.5 standard errors, at most 1.5 "
    "times as wide, and no warning",
    "robustness": "a bias within two standard errors of 0, unless both sides are blinded",
    "sensitivity": "no bias once adjusted",
    "small": "a ratio of at most 1.2 on 50 units of the linear system",
    "icu": "errors of at most 8.15 mmHg at one hour, and 9.55 at five",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.accuracy",
        description="\n".join(f"{name:15} {x.__doc__}" for name, x in EXPERIMENTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="+", choices=EXPERIMENTS, metavar="NAME")
    add("--results", type=Path, default="results", help="a run kept in this folder is not redone")
    add("--workers", type=int, default=1, help="runs at a time; above 1, each has one thread")
    add("--seeds", type=int, default=3)
    add("--first-seed", type=int, default=0)
    add("--tiny", action="store_true", help="sizes that only show that the code runs")
    add("--table", help="a real table, as CSV")
    add("--test-table", help="other units with the same columns, for icu")
    add("--unit", default="stay_id", help="the table's unit column")
    add("--time", default="hour", help="its time column")
    options = vars(parser.parse_args(arguments))
    names, folder, seeds = (options.pop(name) for name in ("names", "results", "seeds"))
    first = options.pop("first_seed")
    for name in names:
        EXPERIMENTS[name](Runner(folder, seeds=range(first, first + seeds), **options))
        if name in TARGETS and not options["tiny"]:
            print(f"\nTarget: {TARGETS[name]}.")


if __name__ == "__main__":
    main()
