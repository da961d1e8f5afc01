"""Keeps the rows of Dask arguments together. Dask is imported only once a caller has.

Dask optimises each collection by itself, so two columns of one frame would each get a shuffle of their own, and a
shuffle puts rows in no fixed order. Here the frames of one call become one graph. Rows can then be paired by position
if every argument went through the same shuffles, or none did.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from gpukde.interop.libraries import is_dask, is_instance

# Dask's expressions whose rows come in the order that they arrive, and tasks by which an array's graph shows them.
_RACING = {"DiskShuffle", "P2PShuffle", "HashJoinP2P"}
_RACING_TASKS = "zpartd-", "shuffle-transfer-", "hash-join-transfer-"
# Those whose order depends on the partitions. For Parquet, these depend on which columns are read.
_BY_PARTITION = {"TaskShuffle", "SimpleShuffle", "BroadcastJoin"}
_BY_PARTITION_TASKS = "split-taskshuffle-", "split-simpleshuffle-", "split-stage-", "inter-broadcastjoin-"
_FROM_TASKS = {"FromDelayed", "FromGraph"}
_SORTS = {"SortValuesBlockwise", "SortIndexBlockwise"}
_NO_ORDER = "went through a Dask shuffle (a merge, a shuffle, or a sort with ties), which leaves rows in no fixed order"


class Partitions(NamedTuple):
    """A frame's delayed `parts`, what a task `found` in each, and the `shuffles` that its order depends on."""

    parts: list
    found: list
    shuffles: frozenset[str]


def unordered_error(name: str) -> ValueError:
    return ValueError(
        f"{name} {_NO_ORDER}, so the results could not be matched to its rows. Fix the order first, with "
        "frame = frame.persist() or frame.compute(), and take the columns from that frame."
    )


def changed_error() -> ValueError:
    return ValueError(
        "a Dask collection gave other rows when it was read again: its files have changed, or it picks rows at random "
        "or by their order after a shuffle, as sample and drop_duplicates do. Call persist() on it first."
    )


def is_dask_frame(value: Any) -> bool:
    return is_dask(value) and not is_instance(value, "dask.array", "Array")


def _task_shuffles(keys: Iterable) -> frozenset[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    marks = _RACING_TASKS + _BY_PARTITION_TASKS * any("read_parquet" in name for name in names)
    return frozenset(name for name in names if any(mark in name for mark in marks))


def array_shuffles(array: Any) -> frozenset[str]:
    """Those of the frames that a Dask array was made from."""
    return _task_shuffles(key for layer in array.dask.layers.values() if layer.is_materialized() for key in layer)


def _frame_shuffles(root: Any, strict_sorts: set[str]) -> frozenset[str]:
    """Those under an expression. A sort without ties undoes all that came before it."""
    shuffles, seen, stack = set[str](), set(strict_sorts), [root]
    while stack:
        if (step := stack.pop())._name in seen:
            continue
        seen.add(step._name)
        stack += step.dependencies()
        kind = type(step).__name__
        by_partition = kind in _BY_PARTITION or (kind == "BlockwiseMerge" and step.left.npartitions < step.npartitions)
        if kind in _RACING or (by_partition and any("read_parquet" in source._name for source in step.walk())):
            shuffles.add(step._name)
        elif kind in _FROM_TASKS:
            shuffles |= _task_shuffles(step.__dask_graph__())
    return frozenset(shuffles)


def _has_ties(part: Any, by: Any) -> bool:
    if by is None:
        return not part.index.is_unique
    keys = [by] if isinstance(by, str) else list(by)
    return bool((part if set(keys) <= set(part.columns) else part.reset_index()).duplicated(keys).any())


def _boxed(part: Any) -> Any:
    """One cell that holds a partition, so that partitions with different columns can be stacked."""
    import pandas

    return pandas.Series([[part]], dtype=object)


def _unboxed(box: Any) -> Any:
    return box.iloc[0][0]


def read_frames(frames: list, task: Callable[[Any], Any]) -> list[Partitions]:
    """Make one graph of the frames, and run `task` on each of their partitions."""
    if not frames:
        return []
    import dask
    from dask import dataframe
    from dask.delayed import Delayed

    settings = {"meta": (None, object), "clear_divisions": True}
    boxes = [frame.map_partitions(_boxed, **settings) for frame in frames]
    # A first frame of unknown divisions keeps Dask from working out those of the others too early. For a sort after a
    # merge, that would deadlock with a LocalCluster on Python 3.11.
    first = dataframe.from_dict({"nothing": [0]}, 1).map_partitions(_boxed, **settings)
    # Only the optimised frame knows its partitions: reads of a few Parquet columns are joined.
    stack = dataframe.concat([first, *boxes]).optimize(fuse=False)
    roots, delayed = stack.expr.dependencies()[1:], stack.to_delayed(False)[1:]
    remaining, graph, layer = iter(delayed), delayed[0].dask, delayed[0].__dask_layers__()[0]
    parts = [[dask.delayed(_unboxed)(next(remaining)) for _ in range(root.npartitions)] for root in roots]
    ties = {
        sort._name: [
            dask.delayed(_has_ties)(Delayed(key, graph, layer=layer), getattr(sort, "sort_kwargs", {}).get("by"))
            for key in sort.__dask_keys__()
            if key in graph
        ]
        for sort in stack.expr.walk()
        if type(sort).__name__ in _SORTS
    }
    found, ties = dask.compute([[dask.delayed(task)(part) for part in each] for each in parts], ties)
    strict_sorts = {name for name, tied in ties.items() if not any(tied)}
    return list(map(Partitions, parts, found, (_frame_shuffles(root, strict_sorts) for root in roots)))


def check_paired(shuffles: Mapping[str, frozenset[str]]) -> None:
    """Arguments can be paired row by row if they went through the same shuffles."""
    if len(set(shuffles.values())) > 1:
        shuffled = max(shuffles, key=lambda name: len(shuffles[name]))
        other = next(name for name in shuffles if shuffles[name] != shuffles[shuffled])
        raise ValueError(
            f"the rows of {shuffled} and {other} cannot be matched: {shuffled} {_NO_ORDER}, and {other} did not go "
            "through the same one. Pass columns of one Dask data frame, without making arrays of them, or fix the "
            "order first with frame = frame.persist()."
        )


def _leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given, with each column of a mapping by itself."""
    leaves: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            leaves |= {f"column {key!r} of {name}": column for key, column in value.items()}
        elif value is not None and not isinstance(value, str):
            leaves[name] = value
    return leaves


def _collect(arguments: Mapping[str, Any], ordered: bool) -> list:
    leaves = _leaves(arguments)
    if not any(map(is_dask, leaves.values())):
        return list(arguments.values())
    import dask

    frames = {name: value for name, value in leaves.items() if is_dask_frame(value)}
    arrays = {name: value for name, value in leaves.items() if is_dask(value) and name not in frames}
    read = dict(zip(frames, read_frames(list(frames.values()), lambda part: part), strict=True))
    shuffles = dict.fromkeys(leaves, frozenset[str]())
    shuffles |= {name: array_shuffles(array) for name, array in arrays.items()}
    shuffles |= {name: partitions.shuffles for name, partitions in read.items()}
    if ordered and any(shuffles.values()):
        raise unordered_error(next(name for name in shuffles if shuffles[name]))
    check_paired(shuffles)
    values = dict(zip(map(id, arrays.values()), dask.compute(*arrays.values()), strict=True))
    if frames:
        from dask.dataframe.dispatch import concat

        values |= {id(frames[name]): concat(partitions.found, uniform=True) for name, partitions in read.items()}
    return [
        {key: values.get(id(column), column) for key, column in value.items()}
        if isinstance(value, Mapping)
        else values.get(id(value), value)
        for value in arguments.values()
    ]


def collect(**arguments: Any) -> list:
    """Arguments that have a row for each point, with those that are Dask's brought to this process, row beside row."""
    return _collect(arguments, ordered=False)


def collect_in_order(value: Any, name: str) -> Any:
    """The same for an argument that gets a result for each row, and so needs a fixed order."""
    return _collect({name: value}, ordered=True)[0]
