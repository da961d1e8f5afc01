"""Surveys and checks many columns of weights. The sample that they go with has its points without weights."""

from functools import partial

import numpy as np

from gpukde.backend import registry
from gpukde.backend.notices import warn
from gpukde.backend.protocol import Backend
from gpukde.engine import dispatch
from gpukde.engine.payload.columns import Payload
from gpukde.engine.payload.single import column_points
from gpukde.interop.weight_columns import WeightColumns
from gpukde.model.sample import NoEstimateError, Sample


def _check(sample: Sample, columns: WeightColumns, payload: Payload) -> None:
    if sample.options.nan_policy == "raise" and len(bad := np.flatnonzero(payload.bad)):
        points, rows = column_points(sample.points, payload, registry.cpu(sample.threads), int(bad[0]))
        row = points.first_bad_row if rows is None else rows[points.first_bad_row]
        raise ValueError(
            f"{columns.named(bad)} hold{'s' * (len(bad) == 1)} a missing, masked or infinite value; the first is in "
            f"row {row}. Pass nan_policy='omit' to leave such values out."
        )
    if sample.options.normalize and len(wrong := np.flatnonzero((payload.counts > 0) & (payload.totals <= 0))):
        raise NoEstimateError(
            f"{columns.named(wrong)} must have a positive sum. Pass normalize=False to use the weights as they are."
        )


def survey_columns(sample: Sample) -> tuple[Sample, Payload | None]:
    """The sample, with its own copy of the columns if it is lasting, and their survey."""
    data, options, columns = sample.data, sample.options, sample.data.weight_columns
    if columns is None:
        return sample, None

    def work(backend: Backend) -> Payload:
        table = columns.table.snapshot(backend) if sample.lasting else columns.table
        if not data.table.lazy:
            return Payload.of(table, data.table, backend, options.normalize)
        from gpukde.dask.columns import tally_partitions

        return Payload(table, partial(tally_partitions, table, data.table), options.normalize)

    payload = dispatch.beside_data(work, options.backend, sample.threads, data.views)
    _check(sample, columns, payload)
    return sample._replace(data=data._replace(weight_columns=columns._replace(table=payload.table))), payload


def warn_of_empty_columns(sample: Sample, payload: Payload | None) -> None:
    columns = sample.data.weight_columns
    if columns and payload and sample.options.normalize and len(empty := np.flatnonzero(payload.counts == 0)):
        verbs = "has no weight, so its density is" if len(empty) == 1 else "have no weight, so their densities are"
        warn(f"{columns.named(empty)} {verbs} NaN. With normalize=False, such a column gives zeros.")
