"""How near the estimate comes to the timings, and how often it names the faster of two programs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import median

from coda_agent.bench.estimate.corpus import kind_of
from coda_agent.bench.estimate.fitting import Sample, fit, samples
from coda_agent.bench.estimate.records import Timings
from coda_agent.bench.figures import Row, Tables
from coda_agent.compiler.estimate.chip import H200
from coda_agent.errors import InputError

NEAR, APART = 0.25, 1.15
Estimated = list[tuple[Sample, float]]


def tables(timings: Timings) -> Tables:
    """The errors are those of the constants in use, and not of the ones that are fitted here."""
    every = list(samples(timings))
    held_out, fitted = ([sample for sample in every if sample.subject.held_out == held] for held in (True, False))
    compiled, fitted_compiled = (
        [(sample, sample.compiled.us()) for sample in some if sample.compiled] for some in (held_out, fitted)
    )
    if not compiled or not fitted_compiled:
        raise InputError("the timings need a held-out program and another, whose launches the compiler still makes")
    kinds = defaultdict[str, Estimated](list)
    for sample, us in compiled:
        kinds[kind_of(sample.program)].append((sample, us))
    uncompiled = [(sample, sample.uncompiled.us()) for sample in held_out]
    in_use, refitted = asdict(H200), asdict(fit(fitted))
    stale: list[Row] = [
        {"programs": "held out", "count": len(held_out) - len(compiled)},
        {"programs": "for the fit", "count": len(fitted) - len(fitted_compiled)},
    ]
    return {
        "Error": [
            score("held out, as in a verdict", compiled),
            *(score(f"of those: {kind}", some) for kind, some in sorted(kinds.items())),
            score("held out, with nothing compiled", uncompiled),
            score("used in the fit, as in a verdict", fitted_compiled),
        ],
        "Constants": [{"name": name, "in use": value, "fitted": refitted[name]} for name, value in in_use.items()],
        "Left out, since the compiler now makes other launches for them": stale,
    }


def score(name: str, estimated: Sequence[tuple[Sample, float]]) -> Row:
    errors = [abs(us / sample.timed.us - 1) for sample, us in estimated]
    named = [
        first_us < second_us
        for (first, first_us), (second, second_us) in itertools.permutations(estimated, 2)
        if (first.timed.subject, first.timed.sizes) == (second.timed.subject, second.timed.sizes)
        and second.timed.us >= APART * first.timed.us
    ]
    return {
        "programs": name,
        "count": len(errors),
        "% within 25%": 100 * sum(error <= NEAR for error in errors) / len(errors),
        "median error, %": 100 * median(errors),
        "worst, %": 100 * max(errors),
        "pairs 15% apart": len(named),
        "% with the faster named": 100 * sum(named) / len(named) if named else None,
    }
