"""Describes what a job would do."""

import math
from dataclasses import dataclass, replace

from gpukde.backend.memory import describe_bytes
from gpukde.backend.protocol import Backend
from gpukde.engine import accuracy, tuning
from gpukde.engine.cache import chunk_rows, location_bytes, point_bytes
from gpukde.engine.mixture.terms import MixtureMethod
from gpukde.engine.payload.columns import Payload
from gpukde.engine.payload.single import column_request
from gpukde.engine.planner.choice import Choice, choose
from gpukde.engine.planner.lattice_costs import LatticeCost
from gpukde.engine.planner.payload_choice import choose_sharing, typical_column
from gpukde.engine.planner.payload_costs import most_numbers
from gpukde.engine.planner.strip_costs import NODE_BYTES
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.engine.sweeps.strips import StripMethod
from gpukde.saving import Saved


@dataclass(frozen=True, repr=False)
class Plan(Saved):
    """How a job will run. Print it to see why.

    `precision` is that of the fast pass; values that it cannot certify are redone in float64. `memory` estimates
    the bytes that are needed beyond the inputs, and `seconds` is the cost model's rough guess at the time.

    Examples
    --------
    >>> from gpukde import explain
    >>> plan = explain([0.0, 1.0], [0.5], bw=1.0, backend="cpu")
    >>> plan.backend, plan.method
    ('cpu', 'direct')
    """

    backend: str
    method: str
    precision: str
    memory: int
    seconds: float
    reasons: tuple[str, ...]

    __module__ = "gpukde"

    def __repr__(self) -> str:
        head = (
            f"{self.method} in {self.precision} on {self.backend}, with about {describe_bytes(self.memory)} of memory"
        )
        return "\n  ".join([head, *self.reasons])


def _time(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:.2g} ms" if nanoseconds < 1e8 else f"{nanoseconds / 1e9:,.1f} s"


def _why_backend(request: Request, backend: Backend) -> str:
    if request.backend != "auto":
        why = "it was asked for"
    elif backend.device is not None:
        why = "the data are on it" if request.views else "it is faster, transfers included"
    else:
        why = "no GPU works here, or the job is too short to gain from one"
    return f"Back end: {backend.name} ({backend.description}), because {why}."


def _describe_lattice(lattice: LatticeCost) -> str:
    if isinstance(lattice.method, StripMethod):
        return (
            "Strips: points well inside a kernel's rim count through their moments, and only the others by pairs."
        ) + (f" A lattice of {lattice.nodes:,.0f} nodes adds the kernel's cusp." if lattice.method.remainder else "")
    if isinstance(lattice.method, MixtureMethod):
        count = len(lattice.method.rule.widths)
        return (
            f"Mixture: {count} Gaussians add up to the kernel. Lattices sum the wide ones, and pairs the narrow ones."
        )
    (order, step), core = lattice.method.spline, lattice.method.core
    return (
        f"Lattice: {lattice.nodes:,.0f} nodes, {step:.2g} bandwidths apart, with a spline of order {order}. It "
        f"certifies values to about {lattice.certified:.0f} bandwidths from the points; the others are redone."
    ) + (f" The densest {1 - core.rim_share:.0%} of the points take order {core.spline.order}." if core else "")


def _why_method(request: Request, choice: Choice) -> list[str]:
    pairs, lattice, by_lattice = choice
    times = f"pairs would take about {_time(pairs.total)}"
    if lattice is not None:
        times += f", and {'strips' if isinstance(lattice.method, StripMethod) else 'a lattice'} {_time(lattice.total)}"
    elif request.method == "auto" and not request.spec.fits_lattice:
        times += ", and lattices take only Gaussians of one width"
    elif request.method == "auto" and request.points.d > LATTICE_DIMENSIONS:
        times += f", and lattices stop at {LATTICE_DIMENSIONS} dimensions"
    lines = [f"Method: {'' if request.method == 'auto' else f'{request.method} was asked for; '}{times}."]
    if lattice is not None and by_lattice:
        lines.append(_describe_lattice(lattice))
    elif pairs.product:
        lines.append(pairs.product.describe())
    elif pairs.method.sweeps:
        lines.append("Precision: in 1-D, running float64 sums over the sorted points stand in for the pairs.")
    elif pairs.method.bricks:
        lines.append("Precision: on a grid, each term is a product of float64 factors, one for each axis.")
    elif pairs.method.term is None:
        lines.append("Precision: with so few points or locations, every pair is done in plain float64.")
    elif pairs.method.term.precision == "float32":
        lines.append("Precision: float32 tiles. Those whose error bound does not fit are redone in float64.")
    else:
        lines.append("Precision: float64 tiles, because float32 would have to redo too many of them.")
    return lines


def _plan_columns(request: Request, payload: Payload, backend: Backend, reasons: list[str]) -> Plan:
    choice, n, d = choose_sharing(request, payload, backend), request.points.n, request.points.d
    times = [f"one by one they would take about {_time(choice.alone())}"]
    times += [f"sharing {way.name} {_time(way.time)}" for way in choice.ways]
    count = f"{payload.k:,} column{'s' * (payload.k > 1)}"
    if (way := choice.shared) is None:
        one = make_plan(column_request(request, payload, backend, typical_column(payload)), backend)
        reasons.append(f"Weights: {count}, to be summed one by one; {', '.join(times)}. For a typical one:")
        return replace(one, seconds=choice.alone() / 1e9, reasons=(*reasons, *one.reasons[len(reasons) - 1 :]))
    size = min(way.width, payload.k)
    reasons.append(
        f"Weights: {count}, to share {way.name}, up to {size} at a time; "
        f"{', '.join(times)}. Values that this cannot certify are redone for their own columns."
    )
    if way.lattice:
        reasons.append(_describe_lattice(way.lattice))
    arrays = [request.locations.n, payload.counts.mean() * 2 if payload.is_sparse else 2 * n]
    arrays += [way.lattice.nodes] * 4 if way.lattice else []
    memory = request.result_bytes + n * point_bytes(d) + 8 * sum(min(size * k, most_numbers(backend)) for k in arrays)
    method, precision = "lattice" if way.lattice else "pruned" if way.prune else "direct", "float64"
    if way.product:
        method, precision = way.product.plan
        reasons.append(way.product.describe())
    return Plan(backend.name, method, precision, math.ceil(memory), way.time / 1e9, tuple(reasons))


def through_nodes(plan: Plan, nanoseconds: float, who_goes: str) -> Plan:
    """A plan for points with widths of their own, changed to the route that takes them through regular nodes."""
    reason = (
        f"Widths: {who_goes} through regular nodes, which lattices then sum. That takes about {_time(nanoseconds)}, "
        f"and {_time(1e9 * plan.seconds)} without nodes."
    )
    shared = tuple(line for line in plan.reasons if line.startswith(("Job", "Back end", "Images")))
    return replace(plan, method="lattice", precision="float64", seconds=nanoseconds / 1e9, reasons=(*shared, reason))


def make_plan(request: Request, backend: Backend) -> Plan:
    """The plan of the first batch of locations and the largest point set, which stand for the rest."""
    points, m, (rtol, atol) = request.points, request.locations.n, request.tolerances
    size = f"Job: {points.n:,} points at {m:,} locations in {points.d}-D, to rtol={rtol:g} and atol={atol:g}"
    small = f", as any job of up to {accuracy.SMALL_JOB:,} pairs" if rtol < request.rtol else ""
    reasons = [f"{size}{small}.", _why_backend(request, backend)]
    if request.domain is not None:
        reasons.append("Images: beyond the walls or periods, those that matter to a location are summed too.")
    if not points.n or not m:
        return Plan(
            backend.name,
            "direct",
            "float64",
            request.result_bytes,
            0.0,
            (*reasons, "There is nothing to sum."),
        )
    if request.payload is not None:
        return _plan_columns(request, request.payload, backend, reasons)
    job, (_, targets) = request.job(backend), next(request.batches(backend))
    point_set = max(request.point_sets(backend), key=lambda point_set: point_set.n)
    choice = choose(job, point_set, targets, m, request.method, first=True)
    held = points.n if job.cache else min(points.n, chunk_rows(backend, points.d))
    memory: float = request.result_bytes + targets.size * location_bytes(points.d)
    if choice.lattice is not None and choice.by_lattice and isinstance(choice.lattice.method, StripMethod):
        method, precision = "pruned", choice.lattice.method.precision
        memory += NODE_BYTES * choice.lattice.nodes
        memory += held * (point_bytes(points.d) + choice.lattice.method.fit.terms(points.d))
    elif choice.lattice is not None and choice.by_lattice:
        method, precision = "lattice", "float64"
        memory += 32 * choice.lattice.nodes + held * point_bytes(points.d) / 4
    elif product := choice.pairs.product:
        method, precision = product.plan
        memory += held * (product.format.itemsize * points.d + 64)
    else:
        term = choice.pairs.method.term
        method, precision = (
            "pruned" if choice.pairs.method.prune else "direct",
            term.precision if term else "float64",
        )
        memory += held * point_bytes(points.d)
    seconds = choice.nanoseconds * points.n / point_set.n / 1e9
    return Plan(backend.name, method, precision, math.ceil(memory), seconds, (*reasons, *_why_method(request, choice)))


def expected_seconds(request: Request, cpu: Backend) -> float:
    """About how long any request takes on the CPU. Groups and masses are priced as every pair in float64."""
    points, groups = request.points, request.spec.groups
    if groups is None and request.spec.masses is None:
        return make_plan(request, cpu).seconds
    pairs = points.n * (request.locations.n if groups is None else groups.size)
    return pairs * (points.d + 12) * tuning.CPU.fallback / cpu.power / 1e9
