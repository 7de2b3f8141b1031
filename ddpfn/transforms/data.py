"""Transforms that say where the batches come from."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from typing import Any

import attrs
import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ddpfn.core.rows import Rows
from ddpfn.core.settings import Scope
from ddpfn.data.indexed import Indexed
from ddpfn.data.self_sharded import Batches, Shard
from ddpfn.data.sharded import is_stream
from ddpfn.data.source import Source
from ddpfn.data.streamed import Streamed
from ddpfn.run import preflight
from ddpfn.step import BuiltIn, Transform, name_of
from ddpfn.util import arguments

_WHERE = "with_sharded_sampler"
_INSTEAD = "build the loader in with_batches(lambda shard: ...)"


def with_sharded_sampler(
    dataset: Any,
    batch_size: int | None = None,
    *,
    epochs: int = 1,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Iterable[Any]] | None = None,
    lengths: Any = None,
    drop_last: bool = False,
    replicate: bool = False,
    collate_first: bool = False,
    **loader_options: Any,
) -> Transform:
    """Feed a run with global batches, of which each rank loads a share.

    The batches do not depend on the world size, and are never padded. A rank with no rows gets
    a batch of zero rows. Each row is loaded under its own seed, so random augmentation repeats.

    Args:
        dataset: A map-style or iterable dataset.
        batch_size: The rows of a batch over all ranks. It need not divide by anything.
        epochs: The passes over the data.
        steps: End after this many steps. If `epochs` is left at 1, the data repeats as needed.
        shuffle: Take a new order in each epoch.
        seed: For the order, the sampler and the augmentation.
        sampler: Indices into `dataset`, drawn once an epoch for all ranks.
        batch_sampler: In place of `batch_size`, the indices of each global batch, of any size.
        lengths: A number for each row of `dataset`, such as its tokens, in a sequence, an array or
            a column. Each global batch is then dealt over ranks and slices so that they hold little
            padding and finish together. Without it, each share is contiguous.
        drop_last: Leave out an epoch's last global batch, if it is short.
        replicate: Show every rank the whole batch, and count it once.
        collate_first: Have each rank load and collate the global batch, and then cut its share. A
            `collate_fn` that draws random numbers, mixes rows or pads then gives the same batches
            at any world size.
        **loader_options: For `DataLoader`, such as `collate_fn` and `num_workers`.
    """
    shuffle = arguments.flag(_WHERE, "shuffle", shuffle)
    _check_dataset(dataset)
    _check_order(dataset, shuffle, sampler)
    _check_options(loader_options)
    if batch_sampler is not None:
        others = batch_size is not None or shuffle or sampler is not None or drop_last
        _check_batch_sampler(dataset, batch_sampler, others)
    elif batch_size is None:
        raise TypeError(f"{_WHERE}: give a batch_size, or a batch_sampler.")
    source = (Streamed if is_stream(dataset) else Indexed)(
        dataset=dataset,
        batch_size=None
        if batch_size is None
        else arguments.whole(_WHERE, "batch_size", batch_size),
        **_length(_WHERE, epochs, steps),
        shuffle=shuffle,
        seed=arguments.whole(_WHERE, "seed", seed, least=0),
        sampler=sampler if batch_sampler is None else batch_sampler,
        lengths=None if lengths is None else _checked_lengths(dataset, lengths),
        drop_last=arguments.flag(_WHERE, "drop_last", drop_last),
        replicate=arguments.flag(_WHERE, "replicate", replicate),
        collate_first=arguments.flag(_WHERE, "collate_first", collate_first),
        options=loader_options,
    )
    no_batches = batch_size is None and source.per_epoch() == 0
    if source.rows() == 0 or no_batches or (not is_stream(dataset) and len(dataset) == 0):
        raise ValueError(
            f"{_WHERE}: the dataset or its sampler is empty, so there is no step to run."
        )
    if source.per_epoch() == 0:
        raise ValueError(
            f"{_WHERE}: drop_last=True would drop all {source.rows()} rows, which are fewer than "
            f"one batch of {batch_size}. Lower batch_size, or keep the last batch."
        )
    size = f"batch_size={batch_size}" if batch_size else f"batch_sampler={name_of(batch_sampler)}"
    text = f"{_WHERE}({type(dataset).__name__}, {size})"
    return _feeding(source, text)


def with_batches(
    make: Callable[[Shard], Iterable[Any]],
    *,
    epochs: int = 1,
    steps: int | None = None,
    seed: int = 0,
) -> Transform:
    """Feed a run with data that shards itself.

    The global batch of a step is the ranks' batches together. Ranks may run dry at different
    times, or have nothing: they get batches of zero rows until all are dry.

    Args:
        make: Called on each rank, in each epoch, with a `Shard`. It returns that rank's batches.
        epochs: The passes over the data.
        steps: End after this many steps. If `epochs` is left at 1, the data repeats as needed.
        seed: For the random numbers that `make` and its batches draw.
    """
    if not callable(make):
        raise TypeError(
            f"with_batches: expected a function from a Shard to that rank's batches, got a "
            f"{type(make).__name__}. For a whole dataset, use with_sharded_sampler."
        )
    seed = arguments.whole("with_batches", "seed", seed, least=0)
    source = Batches(make, **_length("with_batches", epochs, steps), seed=seed)
    return _feeding(source, f"with_batches({name_of(make)})")


def with_rows(count: Callable[[Any], int], cut: Callable[[Any, int, int], Any]) -> Transform:
    """Say what the rows of a batch are, where its structure does not show it.

    Args:
        count: `batch -> rows`.
        cut: `(batch, start, stop) -> batch` of those rows, which may be none.

    Examples:
        >>> time_major = with_rows(lambda x: x.shape[1], lambda x, start, stop: x[:, start:stop])
    """
    arguments.function("with_rows", "count", count)
    arguments.function("with_rows", "cut", cut)
    text = f"with_rows({name_of(count)}, {name_of(cut)})"
    rows = Rows(count, cut)
    return BuiltIn(text, lambda s: attrs.evolve(s, rows=rows), "rows", Scope.WHOLE_STEP)


def _feeding(source: Source, text: str) -> Transform:
    return BuiltIn(text, lambda s: attrs.evolve(s, data=source), preflight.DATA, Scope.RUN)


def _length(where: str, epochs: int, steps: int | None) -> dict[str, Any]:
    epochs = arguments.whole(where, "epochs", epochs)
    if steps is None:
        return {"epochs": epochs, "steps": None}
    return {
        "epochs": None if epochs == 1 else epochs,
        "steps": arguments.whole(where, "steps", steps),
    }


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError(
            f"{_WHERE}: got a DataLoader, whose rows are already batched and may be sharded. Pass "
            f"its dataset, or {_INSTEAD}."
        )
    if hasattr(dataset, "subject_sampler"):
        raise TypeError(
            f"{_WHERE}: a {kind} chooses its own rows whatever index it is asked for, so it cannot "
            f"be sharded by index. Give it subject_sampler=shard.sampler(subjects), and {_INSTEAD}."
        )
    columns = type(dataset) is tuple and dataset and all(isinstance(c, Tensor) for c in dataset)
    if columns or (
        isinstance(dataset, Mapping)
        and 0 not in dataset
        and isinstance(next(iter(dataset), 0), str)
    ):
        raise TypeError(
            f"{_WHERE}: got a {kind} of columns, not a dataset of rows. Use "
            "torch.utils.data.TensorDataset or StackDataset, or a list of rows."
        )
    if isinstance(dataset, Iterator) and not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{_WHERE}: a {kind} can be read only once, in one process. Pass a list, or an "
            "IterableDataset whose __iter__ starts afresh."
        )
    usable = isinstance(dataset, Iterable if is_stream(dataset) else Sized)
    if not usable or isinstance(dataset, str | bytes | os.PathLike | DistributedSampler):
        raise TypeError(
            f"{_WHERE}: expected a dataset, with __len__ and __getitem__ or with __iter__, got a "
            f"{kind}. For data that shards itself, use with_batches."
        )


def _check_order(dataset: Any, shuffle: bool, sampler: Any) -> None:
    if is_stream(dataset) and (shuffle or sampler is not None):
        raise ValueError(
            f"{_WHERE}: an iterable dataset has no indices to shuffle or sample. Shuffle inside it."
        )
    if sampler is None:
        return
    if shuffle:
        raise ValueError(f"{_WHERE}: the sampler decides the order. Remove shuffle=True.")
    if isinstance(sampler, DistributedSampler) or hasattr(sampler, "num_replicas"):
        raise TypeError(
            f"{_WHERE}: {type(sampler).__name__} shards the rows itself, so they would be sharded "
            f"twice. Use shuffle=True instead, or {_INSTEAD}."
        )
    if isinstance(sampler, BatchSampler | Iterator) or not isinstance(sampler, Iterable):
        raise TypeError(
            f"{_WHERE}: the sampler must give single indices, afresh in each epoch, got a "
            f"{type(sampler).__name__}. To make your own batches, pass batch_sampler=."
        )


def _checked_lengths(dataset: Any, lengths: Any) -> np.ndarray:
    if is_stream(dataset):
        raise ValueError(
            f"{_WHERE}: an iterable dataset has no indices for lengths. Leave them out: under "
            "with_no_sync, each rank sorts its own rows by size."
        )
    if isinstance(lengths, str | bytes | Mapping | Set) or not isinstance(lengths, Sized):
        raise TypeError(
            f"{_WHERE}: lengths must hold a number for each row, as a list or dataset['length'] "
            f"does, got {f'{lengths!r:.40}' if isinstance(lengths, str) else name_of(lengths)}."
        )
    if len(lengths) != len(dataset):
        raise ValueError(
            f"{_WHERE}: there are {len(lengths)} lengths for {len(dataset)} rows. Give one for "
            "each row of the dataset, in its order, whichever rows a sampler draws."
        )
    values: Any = lengths
    try:
        # A Hugging Face column gives a slice at once, and its items one by one.
        found = np.array(values.tolist() if isinstance(values, Tensor) else values[:])
    except (TypeError, ValueError):
        found = np.array(None)
    if found.ndim != 1 or found.dtype.kind not in "iuf":
        raise TypeError(
            f"{_WHERE}: lengths must be one number for each row, such as len(row['input_ids']), "
            "with none missing."
        )
    if len(bad := np.flatnonzero(~(np.isfinite(found) & (found > 0)))):
        raise ValueError(
            f"{_WHERE}: lengths must be positive and finite, but that of row {bad[0]} is "
            f"{found[bad[0]]}. Give an empty row the length 1."
        )
    return found.astype(np.float64)


def _check_batch_sampler(dataset: Any, batches: Any, has_other_options: bool) -> None:
    kind = type(batches).__name__
    if has_other_options:
        raise TypeError(
            f"{_WHERE}: the batch_sampler decides the batches. Leave out batch_size, shuffle, "
            "sampler and drop_last."
        )
    if is_stream(dataset):
        raise ValueError(f"{_WHERE}: an iterable dataset has no indices for a batch_sampler.")
    if any(hasattr(one, "num_replicas") for one in (batches, getattr(batches, "sampler", None))):
        raise TypeError(
            f"{_WHERE}: the {kind} shards the rows itself, so they would be sharded twice. Let it "
            f"make the batches of one process, or {_INSTEAD}."
        )
    if isinstance(batches, Iterator) or not isinstance(batches, Iterable):
        raise TypeError(
            f"{_WHERE}: the batch_sampler must give lists of indices, afresh in each epoch, got a "
            f"{kind}. Pass a list, or an object with __iter__."
        )


def _check_options(options: Mapping[str, Any]) -> None:
    known = inspect.signature(DataLoader).parameters
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{_WHERE}: neither it nor DataLoader has an argument {name!r}.")
        if isinstance(known[name].default, bool):
            arguments.flag(_WHERE, name, value)
        if name == "generator" and value is not None:
            raise TypeError(f"{_WHERE}: pass seed= rather than a generator.")
        if name == "in_order" and not value:
            raise TypeError(
                f"{_WHERE}: with {name}, ranks would not agree on the batches. Instead, {_INSTEAD}."
            )
