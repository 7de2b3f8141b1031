"""What a step sends beside its gradients, and what it does when its forecast is wrong."""

import concurrent.futures
import copy
import functools
import itertools
import queue
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import (
    ROOT,
    RUNNERS,
    Crash,
    assert_matches,
    assert_same_bits,
    batches_of,
    crash_after,
    mlp,
    mse,
    plain,
    python,
    rows,
    run,
    sequences,
    state_of,
    token_mean,
    training,
)
from torch import nn
from torch.utils.data import TensorDataset

import ddpfn
from ddpfn.comm import doubling
from ddpfn.comm.board import Board
from ddpfn.comm.distributed import DistributedGroup
from ddpfn.comm.group import as_they_are, for_rank_0
from ddpfn.run import drift

gloo = RUNNERS["gloo"]
overlapping = pytest.mark.parametrize("runner", [gloo, ddpfn.testing.simulate], ids=["gloo", "sim"])
sliced_or_not = pytest.mark.parametrize("more", [[], [ddpfn.with_no_sync(2)]], ids=["one", "two"])


def swapped(size, shorten):
    wires = {pair: queue.SimpleQueue() for pair in itertools.permutations(range(size), 2)}

    def trade(rank, peer, messages, receives):
        if messages is not None:
            wires[rank, peer].put(messages)
        return wires[peer, rank].get(timeout=20) if receives else []

    def of_rank(rank):
        return doubling.swapped(rank, size, bytes([rank]), shorten, functools.partial(trade, rank))

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        found = list(pool.map(of_rank, range(size)))
    assert all(wire.empty() for wire in wires.values())
    return found


@pytest.mark.parametrize("size", [*range(1, 14), 31, 32, 33])
def test_every_rank_gets_every_message_in_order(size):
    everything = [bytes([rank]) for rank in range(size)]
    assert swapped(size, as_they_are) == [everything] * size
    first, *others = swapped(size, for_rank_0)
    assert first == everything and all(one[0] == b"\0" for one in others)
    assert all(len(one) <= 3 for one in others)


def test_the_traffic_grows_with_the_logarithm_of_the_ranks():
    table = python(ROOT / "benchmarks" / "traffic.py", "--ranks", 2, 16).splitlines()[2:]
    assert table == ["| 2 | 1 | 1 | 1,024 | 1 |", "| 16 | 1 | 4 | 4,096 | 4 |"]


@pytest.mark.parametrize(
    ("job", "exchanges"),
    [
        ("plain", 1),
        ("stream", 2),
        ("with_batches", 2),
        ("with_allreduce_metrics", 2),
        ("all_sum", 3),
    ],
)
def test_a_block_of_ranks_sends_on_one_message_for_all(job, exchanges):
    found = runpy.run_path(ROOT / "benchmarks" / "traffic.py")["exchanges"](job, 5)
    assert len(found) == exchanges
    for by_rank in found:
        messages, (shorten, *_) = zip(*by_rank, strict=True)
        [merged] = shorten(list(messages), False)
        assert len(merged) < 1.2 * max(map(len, messages))


class Words:
    """A metric of the user's, whose value depends on the order."""

    def __init__(self, text):
        self.text = text

    def merge(self, other):
        return Words(self.text + other.text)

    def compute(self):
        return self.text


def test_what_is_merged_on_the_way_is_whole_and_the_same_on_every_rank():
    """Of 5 ranks, two form a pair. They run dry one after another, and rank 0 has nothing."""

    def batches(shard):
        return [torch.full((shard.rank,), 0.1 * shard.rank, dtype=torch.float64)] * shard.rank

    def step(state, x):
        own = {"mean": ddpfn.Mean.of(x), "rows": ddpfn.Gather(x), "words": Words("abcde"[len(x)])}
        return state, own | ({"largest": ddpfn.Max(x)} if len(x) > 2 else {})

    def keeping(step):
        def kept(state, x):
            state, metrics = step(state, x)
            values = {name: metric.compute() for name, metric in metrics.items()}
            values["sums"] = ddpfn.all_sum([float(x.sum()), np.bool_(len(x) > 0)])
            return [*state, values], {}  # A run stops if the ranks' states differ.

        return kept

    more = ddpfn.with_allreduce_metrics(), keeping, ddpfn.with_batches(batches)
    found = gloo(ddpfn.compose(step, *more, ddpfn.with_state([])), 5).state
    assert [values["words"] for values in found] == ["abcde", "aacde", "aaade", "aaaae"]
    for first, values in enumerate(found, 1):
        whole = [0.1 * rank for rank in range(first, 5) for _ in range(rank)]
        assert values["rows"].tolist() == whole and values["largest"] == 0.4
        assert values["mean"] == pytest.approx(sum(whole) / len(whole), rel=1e-14)
        assert values["sums"] == [pytest.approx(sum(whole), rel=1e-14), 5 - first]


def test_metrics_that_cannot_be_merged_on_the_way_are_an_error_that_keeps_the_last_step():
    def step(count, x):
        kind = ddpfn.Max if (count, ddpfn.rank()) == (1, 3) else ddpfn.Sum
        return count + 1, {"value": kind(1.0)}

    more = ddpfn.with_allreduce_metrics(), ddpfn.with_sharded_sampler(range(8), 4)
    with pytest.raises(TypeError, match=r"a Sum on rank \d and a Max on rank 3") as caught:
        gloo(ddpfn.compose(step, *more, ddpfn.with_state(0)), 4)
    assert caught.value.result.state == 1


def test_real_ranks_make_one_exchange_in_a_steady_step(tmp_path):
    model, data = sequences([*range(1, 41), *range(1, 33)])

    class Noting(TensorDataset):
        """A dataset runs on the ranks, and leaves the step built in."""

        def __getitem__(self, index):
            if not hasattr(plain_swap := DistributedGroup.swap, "notes"):

                def swap(group, *arguments):
                    with (tmp_path / f"rank{group.rank}").open("a") as file:
                        file.write(f"{group.step} {group.call}\n")
                    return plain_swap(group, *arguments)

                swap.notes, DistributedGroup.swap = True, swap
            return super().__getitem__(index)

    more = ddpfn.with_no_sync(2), ddpfn.with_checkpoints(tmp_path / "run", every=50)
    step = training(model, Noting(*data.tensors), 9, *more, loss=token_mean, clip=0.1)
    assert_matches(gloo(step, 3).state, plain(model, batches_of(data, 9), token_mean, clip=0.1))
    for rank in range(3):
        calls = (tmp_path / f"rank{rank}").read_text().splitlines()
        assert len([one for one in calls if one[:2] == "7 " and "the metrics" not in one]) == 1


def test_gathers_and_sums_in_order_on_an_odd_number_of_ranks():
    def main():
        mine = torch.full((2 * ddpfn.rank(), 3), ddpfn.rank(), dtype=torch.int16)
        return ddpfn.all_gather(mine)

    gathered = ddpfn.on_ranks(main, 3, device="cpu", backend="gloo")
    assert gathered.tolist() == [[1] * 3] * 2 + [[2] * 3] * 4
    step = training(mlp(dtype=torch.float32), rows(23, torch.float32), 10)
    step = ddpfn.with_virtual_ranks(5)(step)
    assert_same_bits(gloo(step, 3).state, run(step, 1).state)


class Branches(nn.Module):
    """Each row names the layer that it takes. Those are large enough for a bucket each."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, dtype=torch.float64) for _ in range(3))

    def forward(self, x, choices):
        return torch.stack(
            [self.layers[n](row) for row, n in zip(x, choices.tolist(), strict=True)]
        )


@overlapping
@sliced_or_not
def test_other_parameters_than_in_the_last_step(runner, more):
    """On all ranks or on one; more of them or fewer; and last with a rank that has no rows."""
    steps = [[0] * 6] * 3 + [[0] * 5 + [1], *[[0, 1] * 3] * 3, [1] * 6, *[[2] * 6] * 3, [2, 0]]
    choices = torch.tensor([choice for step in steps for choice in step])
    model, data = Branches(520), TensorDataset(torch.randn(len(choices), 520).double(), choices)

    def loss(model, batch):
        return model(*batch).square().mean()

    result = runner(training(model, data, 6, *more, loss=loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 6), loss))


@overlapping
@sliced_or_not
def test_counts_far_from_the_last_steps(runner, more):
    model, data = sequences([40] * 18 + [0, 0, 1, 0, 0, 0] + [1] * 12 + [40, 40, 40, 0, 0, 3] * 2)
    result = runner(training(model, data, 6, *more, loss=token_mean), 3)
    assert_matches(result.state, plain(model, batches_of(data, 6), token_mean))


@overlapping
@sliced_or_not
def test_a_term_that_appears_on_one_rank(runner, more):
    model, data = mlp(), TensorDataset(*rows(60).tensors, torch.arange(60) % 29 == 28)

    def loss(model, batch):
        out = model(batch[0])
        value = nn.functional.mse_loss(out, batch[1])
        return value + out[batch[2]].square().mean() if batch[2].any() else value

    result = runner(training(model, data, 6, *more, loss=loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 6), loss))


@sliced_or_not
def test_a_resume_has_no_forecast_and_gives_the_same_bits(tmp_path, more):
    model, data = sequences(torch.randint(41, (54,)).tolist())
    step = training(model.float(), data, 6, *more, loss=token_mean)
    saving = ddpfn.with_checkpoints(tmp_path, every=50)(step)
    with pytest.raises(Crash):
        gloo(ddpfn.compose(saving, crash_after(5)), 2)
    assert_same_bits(gloo(saving, 2).state, gloo(step, 2).state)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_error_while_others_have_begun_their_sums_keeps_the_last_step(place):
    model, data = Branches(520), TensorDataset(torch.randn(42, 520).double(), torch.arange(42))

    def fail(here, numbers):
        if here == place and 41 in numbers:
            raise Crash

    def loss(model, batch):
        fail("forward", batch[1])
        middle = model.layers[1](model.layers[0](batch[0]))
        middle.register_hook(lambda _: fail("backward", batch[1]))
        return model.layers[2](middle).square().mean()

    with pytest.raises(Crash) as caught:
        gloo(training(model, data, 6, loss=loss), 3)
    assert_matches(caught.value.result.state, plain(model, batches_of(data, 6)[:6], loss))


@pytest.mark.parametrize("other", ["another model", "all_sum", "nothing"])
def test_ranks_that_disagree_in_a_steady_step_get_an_error(other):
    def main():
        train = ddpfn.with_sharded_sampler(rows(60), 6)(ddpfn.train_step(mse))
        state, wider = state_of(mlp()), state_of(mlp(nn.Linear(6, 6)))
        for number, batch in enumerate(ddpfn.batches(train)):
            if (number, ddpfn.rank()) != (6, 1):
                state, _ = train(state, batch)
            elif other == "another model":
                train(wider, batch)
            elif other == "all_sum":
                ddpfn.all_sum(torch.ones(44, dtype=torch.float64))

    with pytest.raises(RuntimeError, match="Ranks disagree on a collective"):
        ddpfn.on_ranks(main, 2, device="cpu", backend="gloo", timeout=20)


class Counting:
    def __init__(self, store):
        self.store, self.calls = store, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


def test_a_board_takes_a_few_look_ups_however_many_ranks_there_are():
    board = Board(store := Counting(dist.HashStore()), 100)
    for rank in range(1, 100):
        board.post("topic", rank, str(rank))
    assert not board.is_full("topic") and board.absent("topic") == [0]
    store.calls = 0
    board.post("topic", 0, "0")
    assert board.is_full("topic") and board.read("topic") == {n: str(n) for n in range(100)}
    assert store.calls <= 6


def test_only_the_starting_tensors_that_differ_are_sent():
    model = mlp().requires_grad_(False)

    def own_head():
        with torch.no_grad():
            (mine := copy.deepcopy(model))[2].bias.requires_grad_().add_(ddpfn.rank())
        return state_of(mine)

    def main():
        with mock.patch.object(drift, "_of_rank_0", wraps=drift._of_rank_0) as sending:
            state, _ = ddpfn.train_step(mse)(own_head(), rows(4)[ddpfn.rank() :: 2])
        return [call.args[0].shape for call in sending.call_args_list], state

    sent, state = ddpfn.on_ranks(main, 2, device="cpu")
    assert sent == [(2,)]
    model[2].bias.requires_grad_()
    assert_matches(state, plain(model, [rows(4)[:]]))


class Rare(nn.Module):
    def __init__(self, *more):
        super().__init__()
        self.usual, self.rare = nn.Linear(4, 4), nn.Sequential(*more, nn.Linear(4, 4))

    def forward(self, x, chosen):
        out = (middle := self.usual(x)).clone()
        if chosen.any():
            out[chosen] = self.rare(middle[chosen])
        return out


@pytest.mark.parametrize("step", [5, 6, 7])
def test_a_collective_in_backward_while_one_rank_takes_a_new_branch(step):
    model = Rare().double()
    data = TensorDataset(torch.randn(32, 4).double(), torch.arange(32) == 4 * step - 1)

    def log_the_norm(grad):
        ddpfn.all_sum(grad.square().sum())

    def loss(model, batch):
        if (out := model(*batch)).requires_grad:
            out.register_hook(log_the_norm)
        return out.square().mean()

    result = ddpfn.testing.simulate(training(model, data, 4, loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 4), loss))


@overlapping
def test_a_new_branch_with_batchnorm_while_a_rank_has_no_rows(runner):
    model = Rare(nn.BatchNorm1d(3)).double()
    data = TensorDataset(torch.randn(32, 3, 4).double(), torch.arange(32) == 31)

    def loss(model, batch):
        return model(*batch).square().mean()

    result = runner(training(model, data, 6, loss=loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 6), loss))
