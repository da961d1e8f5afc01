"""Makes a job of each term of a mixture, and shares out the errors among them."""

import math
from typing import NamedTuple

from gpukde.backend.constants import UNITS
from gpukde.backend.records import GAUSSIAN, Budget
from gpukde.engine import tuning
from gpukde.engine.accuracy import fit_whitening
from gpukde.engine.cache import Cache
from gpukde.engine.job import Job
from gpukde.engine.mixture.rule import Rule

# A bandwidth of the exponential kernel's whitening, in the rule's units.
LENGTH = UNITS * math.log(2)
# Shares of the tolerance: for the rule, for the terms' sums, and for each of three errors that do not go with a term.
RULE_SHARE, _SUMS_SHARE, SMALL_SHARE = 0.25, 0.62, 0.04
# A looser tolerance would not cover the products of those errors.
_LOOSEST = 1e-2


class MixtureMethod(NamedTuple):
    """At any location, the `rule` is off by its share of the tolerance plus the `floor`."""

    rule: Rule
    floor: float
    # No points are culled for the targets that it leaves.
    window: None = None


def kept_tolerance(job: Job) -> float:
    return min(job.budget.tolerance, _LOOSEST)


def with_floor(job: Job, floor: float) -> Job:
    return job._replace(budget=Budget(job.budget.tolerance, min(math.log2(floor), 20)))


def _stretched(job: Job, stretch: float) -> Job:
    """Its cache is its own, so that an estimator does not keep dozens of lattices."""
    origin, matrix, reach, wide = job.whitening
    return job._replace(
        whitening=type(job.whitening)(origin, matrix * stretch, reach * stretch, wide),
        budget=Budget(kept_tolerance(job) * _SUMS_SHARE, job.budget.log2_floor),
        cache=Cache(tuning.CACHE_SHARE / 2),
    )


def cusp_job(job: Job, cusp: float) -> Job:
    return _stretched(job, 1 / cusp)


def gaussian_job(job: Job, width: float) -> Job:
    """With a gradient it has the plain sums too, as that of a log has."""
    job = _stretched(job, LENGTH / width)
    whitening = fit_whitening(job.whitening._replace(wide=False), job.budget.tolerance, not job.spec.slopes)
    return job._replace(whitening=whitening, spec=job.spec._replace(profile=GAUSSIAN), log=True)


def narrowed(job: Job, factor: float, size: int) -> Job:
    """The same job with a factor on the width at `size` locations. Jobs that differ only in that share their tiles."""
    spec = job.spec._replace(location_factors=job.backend.xp.full(job.start + size, factor), factor_range=(factor,) * 2)
    return job._replace(spec=spec, whitening=job.whitening._replace(wide=True))
