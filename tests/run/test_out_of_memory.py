"""A pass that runs out of memory is run again in smaller slices, or all ranks stop and say why.

Here a layer raises the error. `tests/devices` has a device that really fills up.
"""

import contextlib
import functools
import warnings
import weakref

import pytest
import torch
from ragged import language_model, lengths_of, plainly, text, tuning
from support import (
    assert_matches,
    assert_same_bits,
    batches_of,
    close,
    every_transport,
    mlp,
    mse,
    per_block,
    plain,
    report,
    rows,
    run,
    state_of,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

DATA = rows(59)
BATCHES = batches_of(DATA, 20)


class Room(nn.Module):
    """It has room for so many rows or tokens, on one rank or on all."""

    def __init__(self, most, where="forward", rank=None):
        super().__init__()
        self.most, self.where, self.rank = most, where, rank

    def forward(self, x):
        here = ddpfn.core.context.current().run
        if (
            x.shape[:-1].numel() > self.most
            and here.active
            and self.rank in (None, here.group.rank)
        ):
            if self.where == "forward":
                self.fail()
            if x.requires_grad:
                x.register_hook(self.fail)
        return x

    def fail(self, *_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@contextlib.contextmanager
def told(times=1):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert ["ran out of memory" in str(one.message) for one in caught] == [True] * times


def wide(room):
    """Its later layers fill buckets, which are in flight when backward reaches `room`."""
    return mlp(room, nn.Linear(6, 800), nn.Linear(800, 700), nn.Linear(700, 800), nn.Linear(800, 6))


def slow(params):
    return torch.optim.SGD(params, 0.01)


@every_transport
@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_one_rank_runs_out(runner, where, slices):
    model = wide(Room(3, where, rank=1))
    with told():
        result = runner(training(model, DATA, 20, ddpfn.with_no_sync(slices), optimizer=slow), 2)
    assert_matches(result.state, plain(model, BATCHES, optimizer=slow, losses=(losses := [])))
    close([row["loss"] for row in result.history], losses)


def test_in_the_last_backward_of_a_later_step_with_buckets_in_flight_on_five_ranks():
    model = wide(Room(1, "backward", rank=3))
    lists = [range(4), range(4, 9), range(9, 28), range(28, 30)]
    step = training(model, DATA, None, ddpfn.with_no_sync(2), batch_sampler=lists, optimizer=slow)
    with told():
        state = run(step, 5, backend="gloo").state
    assert_matches(state, plain(model, [DATA[list(one)] for one in lists], optimizer=slow))


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_ragged_rows_stay_dealt(world, has_lengths):
    data, model, log = text(97), language_model(Room(64, "backward")), []
    more = {"lengths": lengths_of(data)} if has_lengths else {}
    with told():
        step = tuning(
            model, data, 48, ddpfn.with_no_sync(2), ddpfn.with_logging(log.append), **more
        )
        assert_matches(simulate(step, world).state, plainly(model, data, 48))
    assert not has_lengths or log[0]["padding_share"] < 0.5


def contrastive(model, batch, join=lambda x: x):
    a, b = join(model(batch[0])), join(batch[1])
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def pairs(model, batch):
    scores = model(batch[0])[:, 0]
    return -F.logsigmoid(scores[0::2] - scores[1::2]).mean()


@pytest.mark.parametrize(("world", "rank"), [(1, None), (2, 1)])
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    "loss", [contrastive, functools.partial(contrastive, join=ddpfn.all_gather), pairs]
)
def test_a_loss_across_rows(loss, where, world, rank):
    model, data = mlp(Room(8, where, rank)), rows(72)
    with told():
        state = simulate(training(model, data, 24, loss=loss), world).state
    assert_matches(state, plain(model, batches_of(data, 24), loss))


def test_an_evaluation():
    def predict(model, batch):
        return {"outputs": ddpfn.Gather(model(batch[0]))}

    model = mlp(Room(3, rank=1))
    feed = ddpfn.with_state(state_of(model)), ddpfn.with_sharded_sampler(DATA, 20)
    with told():
        found = run(ddpfn.compose(ddpfn.eval_step(predict), *feed), 2).metrics["outputs"]
    close(found, model(DATA.tensors[0]).detach())


def test_a_resume_keeps_to_the_size_and_has_the_same_bits(tmp_path):
    def step(*more, steps=6):
        return training(model, DATA, 20, *more, steps=steps)

    model, saving = mlp(nn.Dropout(), Room(3)), ddpfn.with_checkpoints(tmp_path, every=1)
    with told(2):
        whole = run(step(), 2).state
        run(step(saving, steps=2), 2)
    with told(0):
        assert_same_bits(run(step(saving), 2).state, whole)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(2).double())

    def forward(self, out, target):
        loss = F.mse_loss(out - self.centre, target)
        self.centre = self.centre.lerp(ddpfn.all_gather(out.detach()).mean(0), 0.5)
        return loss


def test_what_the_lost_pass_did_to_a_captured_module_is_undone():
    def loss_with(criterion):
        return lambda model, batch: criterion(model(batch[0]), batch[1])

    model, ours, theirs = mlp(Room(5, "backward")), Centred(), Centred()
    lists = [range(4), range(4, 8), range(8, 12), range(12, 24), range(24, 36)]
    with told():
        state = run(training(model, DATA, None, loss=loss_with(ours), batch_sampler=lists), 1).state
    assert_matches(state, plain(model, [DATA[list(one)] for one in lists], loss_with(theirs)))
    close(ours.centre, theirs.centre)


def doubling(model, batch):
    return mse(model, [batch[0].mul_(2), batch[1]])


def doubling_unseen(model, batch):
    batch[0].numpy()[:] *= 2
    return mse(model, batch)


def reducing(model, batch):
    out = model(batch[0])
    torch.distributed.all_reduce(torch.ones(1))
    return F.mse_loss(out, batch[1])


STOPS = {
    "has changed its batch": ([], 3, [], doubling_unseen),
    "through torch.distributed": ([], 3, [], reducing),
    "one row is too much": ([], 0, [], mse),
    "BatchNorm layer needs all rows": ([nn.BatchNorm1d(6)], 3, [], mse),
    "with_local_statistics the slices decide": ([], 3, [ddpfn.with_local_statistics()], mse),
    "with_virtual_ranks promises": ([], 3, [ddpfn.with_virtual_ranks(2)], mse),
    "without the audit": ([], 3, [ddpfn.with_audit(False)], mse),
    "changed its batch in place": ([], 3, [], doubling),
    "a wrapper cannot": ([], 3, [ddpfn.wrap_with(DDP)], mse),
    "wrapper cannot take back": ([], 3, [ddpfn.wrap_with(per_block)], mse),
}


@pytest.mark.filterwarnings("ignore::ddpfn.SplitWarning")
@pytest.mark.timeout(60)
@pytest.mark.parametrize("message", STOPS)
def test_where_finer_slices_would_not_do_all_ranks_stop_with_the_cause(message):
    layers, most, more, loss = STOPS[message]
    step = training(mlp(*layers, Room(most, "backward", rank=1)), DATA, 20, *more, loss=loss)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate") as caught:
        run(step, 2, backend="gloo")
    assert message in report(caught.value)


@pytest.mark.timeout(60)
def test_a_step_that_catches_the_error_does_so_on_every_rank():
    def step(state, batch):
        try:
            return ddpfn.train_step(mse)(state, batch)
        except torch.OutOfMemoryError:
            return state, {}

    model, lists = wide(Room(3, "backward", rank=1)), [range(4), range(4, 24), range(24, 30)]
    feed = (
        ddpfn.with_state(state_of(model, slow)),
        ddpfn.with_sharded_sampler(DATA, batch_sampler=lists),
    )
    state = run(ddpfn.compose(step, *feed, ddpfn.with_local_statistics()), 2, backend="gloo").state
    assert_matches(state, plain(model, [DATA[:4], DATA[24:30]], optimizer=slow))


#: Only the seventh batch, which no routine audit falls on, is too large.
LATE = [*(range(n, n + 4) for n in range(0, 24, 4)), range(24, 48), range(48, 59)]


def test_finer_slices_are_audited_at_once():
    def loss_with(criterion):
        return lambda model, batch: criterion(model(batch[0]), batch[1])

    model, ours, theirs = mlp(Room(6)), Centred(), Centred()
    with told():
        state = run(training(model, DATA, None, loss=loss_with(ours), batch_sampler=LATE), 2).state
    assert_matches(state, plain(model, [DATA[list(one)] for one in LATE], loss_with(theirs)))


@pytest.mark.parametrize(("runner", "world"), [(run, 1), (run, 2), (simulate, 2)])
def test_a_captured_metric_does_not_count_the_lost_pass(runner, world):
    import torchmetrics

    seen = torchmetrics.SumMetric()

    def loss(model, batch):
        seen.update(torch.ones(len(batch[0])))
        return mse(model, batch), {"seen": seen}

    with told():
        result = runner(training(mlp(Room(6)), DATA, None, loss=loss, batch_sampler=LATE), world)
    assert result.metrics["seen"] == 59


def test_the_lost_pass_is_freed_before_the_next():
    held = []

    def loss(model, batch):
        assert all(one() is None for one in held)
        hidden = model[0](batch[0])
        if len(hidden) > 12:
            held.append(weakref.ref(hidden))
        return F.mse_loss((lambda: model[1:](hidden))(), batch[1])

    with told():
        simulate(training(mlp(Room(12)), DATA, None, loss=loss, batch_sampler=LATE), 1)


def test_a_list_of_unequal_rows_is_cut_until_each_part_fits():
    def loss(model, batch):
        return torch.stack(
            [one.mean() for one in model(torch.cat(batch)).split(list(map(len, batch)))]
        ).mean()

    model, data = mlp(Room(15)), [torch.randn(n, 4).double() for n in [10] * 4 + [1] * 4]
    with told():
        state = simulate(training(model, data, 8, loss=loss, collate_fn=list), 1).state
    assert_matches(state, plain(model, [data], loss))
