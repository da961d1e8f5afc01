"""Densities that may take more than one request: balloons, and sums that go through regular nodes."""

from dataclasses import replace
from functools import partial
from typing import Any

from gpukde.adaptive.class_columns import columns_by_classes, columns_time
from gpukde.adaptive.classes import by_classes
from gpukde.adaptive.rungs import may_have_classes, plan_classes
from gpukde.adaptive.widths import balloon
from gpukde.backend.records import DeviceView
from gpukde.engine.planner.explain import Plan, make_plan, through_nodes
from gpukde.engine.request import Request
from gpukde.engine.tables import Table
from gpukde.interop.results import Result
from gpukde.model.estimate import Model
from gpukde.queries.map_nodes import is_map, plan_map


def _may_use_nodes(model: Model, table: Table) -> bool:
    return may_have_classes(model, table) or is_map(model, table)


def fill_by_any_route(model: Model, table: Table, views: tuple[DeviceView, ...], result: Result, log: bool) -> Any:
    """`Model.fill`, at the rows of `table`."""

    def work(model: Model) -> Any:
        gpu = model.sample.gpu
        if model.neighbors is not None:
            return result.fill_array(gpu, partial(balloon, model, table, log))
        request = model.request(table, log, views + result.views, result.nbytes)
        if nodes := plan_map(model, request):
            return result.fill_array(gpu, nodes.fill)
        if columns_time(model, request) is not None:
            return result.fill_array(gpu, partial(columns_by_classes, model, request))
        if model.payload is None and (classes := plan_classes(model, request)):
            return result.fill_array(gpu, partial(by_classes, model, request, classes))
        return model.fill(request, result)

    needs_arrays = model.neighbors is not None or _may_use_nodes(model, table)
    return model.resident(work, views + result.views) if needs_arrays else work(model)


def with_nodes(plan: Plan, request: Request, model: Model) -> Plan:
    """The plan as it is if the points go through nodes, and else as it was."""

    def work(model: Model) -> Plan:
        if nodes := plan_map(model, request):
            first = model.sample.fastest(partial(make_plan, nodes.first), nodes.first, dry=True)
            reason = f"Nodes: the points go through {nodes.first.locations.n:,} regular nodes on their way to the grid."
            reasons = *plan.reasons[:2], f"{reason} For the sums there:", *first.reasons[2:]
            return replace(first, backend=plan.backend, seconds=nodes.nanoseconds / 1e9, reasons=reasons)
        if (nanoseconds := columns_time(model, request)) is not None:
            return through_nodes(plan, nanoseconds, "each column goes")
        if request.payload is None and (classes := plan_classes(model, request)):
            n = sum(len(rows) for rows, _ in classes.members)
            return through_nodes(plan, classes.nanoseconds, f"{n:,} of the points go")
        return plan

    return model.resident(work, request.views) if _may_use_nodes(model, request.locations) else plan
