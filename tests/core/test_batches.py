"""Batches of any ordinary shape are counted, cut and moved rightly."""

import collections
import dataclasses

import pytest
import torch
from support import (
    F64,
    assert_matches,
    batches_of,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
)
from torch import nn

import ddpfn
from ddpfn.core.rows import to_device
from ddpfn.testing import simulate

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    note: str = "shared"


def encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


def checked_names(b):
    assert b["names"] == [str(row) for row in b["x"]] and b["mask"] is None
    return b["x"], b["y"]


SHAPES = {
    "tuple": (lambda x, y: (x, y), lambda b: b),
    "nested dict": (lambda x, y: {"in": {"x": x}, "y": y}, lambda b: (b["in"]["x"], b["y"])),
    "namedtuple": (Pair, lambda b: (b.x, b.y)),
    "dataclass": (Record, lambda b: (b.x, b.y)),
    "tokenizer output": (encoding, lambda b: (b.x, b.y)),
    "numpy": (lambda x, y: (x.numpy(), y.numpy()), lambda b: tuple(map(torch.tensor, b))),
    "strings and None": (
        lambda x, y: {"x": x, "y": y, "names": [str(row) for row in x], "mask": None},
        checked_names,
    ),
    "per-image dicts": (
        lambda x, y: (list(x), [{"boxes": row, "id": 7} for row in y]),
        lambda b: (torch.stack(b[0]), torch.stack([target["boxes"] for target in b[1]])),
    ),
    "two views": (lambda x, y: ([x, x * 0], y), lambda b: (b[0][0] + b[0][1], b[1])),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [2, 4, 7, 12])
def test_a_batch_of_this_shape_gives_the_plain_update(shape, size):
    pack, unpack = SHAPES[shape]

    def collate(samples):
        return pack(*map(torch.stack, zip(*samples, strict=True)))

    def loss(model, batch):
        return mse(model, unpack(batch))

    model, data = mlp(), rows(13)
    step = training(model, data, size, ddpfn.with_no_sync(2), loss=loss, collate_fn=collate)
    for world in (1, 3):
        assert_matches(simulate(step, world).state, plain(model, batches_of(data, size)))
    assert_matches(step(state_of(model), pack(*data[:7]))[0], plain(model, [data[:7]]))


@pytest.mark.parametrize("shape", [name for name in SHAPES if name != "numpy"])
def test_a_batch_of_this_shape_is_moved_whole(shape):
    batch = SHAPES[shape][0](*rows(3)[:])
    moved = to_device(batch, torch.device("meta"))
    found = [leaf for _, leaf in ddpfn.util.tree.leaves(moved) if isinstance(leaf, torch.Tensor)]
    assert type(moved) is type(batch) and found and all(leaf.is_meta for leaf in found)


def test_a_graph_batch_is_counted_and_cut_by_graphs():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    def loss(model, batch):
        pooled = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        return nn.functional.mse_loss(pooled, batch.y)

    graphs = [
        Data(torch.randn(n, 3, dtype=F64), torch.randint(n, (2, 5)), y=torch.randn(1, 2, dtype=F64))
        for n in (2, 5, 3, 7, 4, 2, 6, 3)
    ]
    model, collate = GCNConv(3, 2).double(), Batch.from_data_list
    step = training(model, graphs, 7, ddpfn.with_no_sync(2), loss=loss, collate_fn=collate)
    expected = plain(model, map(collate, batches_of(graphs, 7)), loss)
    assert_matches(run(step, 2).state, expected)


def test_ambiguous_rows_name_the_leaf_and_the_hook_that_settles_them():
    def loss(model, batch):
        return mse(model, (batch["x"].T, batch["y"]))

    def cut(batch, start, stop):
        return {"x": batch["x"][:, start:stop], "y": batch["y"][start:stop]}

    model, (x, y) = mlp(), rows(7)[:]
    step = ddpfn.with_no_sync(3)(ddpfn.train_step(loss))
    with pytest.raises(ValueError, match=r"batch\['x'\] has 4, batch\['y'\] has 7.*with_rows"):
        step(state_of(model), {"x": x.T, "y": y})
    settled = ddpfn.with_rows(lambda batch: len(batch["y"]), cut)(step)
    assert_matches(settled(state_of(model), {"x": x.T, "y": y})[0], plain(model, [(x, y)]))


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_list_of_rows_as_long_as_each_row(rebuilt):
    def loss(model, batch):
        return model(torch.stack(batch)).square().mean()

    def rebuilding(step):
        return lambda state, batch: step(state, [row + 0 for row in batch] if rebuilt else batch)

    model, data = mlp(), rows(14).tensors[0]
    step = training(model, data, 7, ddpfn.with_no_sync(2), rebuilding, loss=loss, collate_fn=list)
    expected = plain(model, [list(data[:7]), list(data[7:])], loss)
    assert_matches(simulate(step, 2).state, expected)
    with pytest.raises(ValueError, match="may be rows or fields"):
        ddpfn.train_step(loss)(state_of(model), list(data))


def test_an_error_in_a_slice_says_that_it_was_one():
    step = training(mlp(), rows(5), 5, ddpfn.with_no_sync(2), loss=lambda model, batch: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="3 of this rank's 5 rows"):
        simulate(step, 1)


def test_a_leaf_that_was_cut_by_chance_is_named():
    def loss(model, batch):
        return (model(batch["x"]) * batch["class weights"][None].expand(-1, 2)).view(-1, 4).mean()

    batch = {"x": rows(2)[:][0], "class weights": torch.ones(2)}
    step = ddpfn.compose(ddpfn.train_step(loss), ddpfn.with_no_sync(2), ddpfn.with_audit(False))
    with pytest.raises(RuntimeError) as caught:
        step(state_of(mlp()), batch)
    assert "batch['class weights']" in (note := caught.value.__notes__[0]) and "with_rows" in note
