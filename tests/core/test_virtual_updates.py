"""Virtual ranks in one process stay apart, whatever a forward, a hook or a scheduler writes."""

import copy

import pytest
import torch
from support import (
    assert_matches,
    assert_same_bits,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    run,
    training,
)
from torch import nn

import ddpfn

DATA = rows(24)
FIVE = ddpfn.with_virtual_ranks(5)


def fused(params):
    return torch.optim.AdamW(params, 0.01, fused=True)


def counting():
    model = mlp(nn.Linear(6, 401), nn.Linear(401, 397), nn.Linear(397, 6))
    model.calls = 0
    return model


@pytest.mark.filterwarnings("ignore:The model carries")
@pytest.mark.parametrize("name", ["2.weight", "2.bias"])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_write_that_no_audit_sees_is_made_once(name, place):
    def shrinking(model, batch):
        def shrink(*_):
            model.get_parameter(name).data.mul_(0.9)

        model.calls += 1  # A plain attribute, so a second call of the loss would not write again.
        if place == "forward" and model.calls % 4 == 3:
            shrink()
        loss = mse(model, batch)
        if place == "backward" and model.calls % 4 == 3:
            loss.register_hook(shrink)
        return loss

    model, more = counting(), (FIVE, ddpfn.with_audit(False))
    step = training(model, DATA, 12, *more, optimizer=fused, loss=shrinking, epochs=4)
    alone, *spread = (run(step, world).state for world in (1, 2, 3))
    assert_matches(alone, plain(model, batches_of(DATA, 12, 4), shrinking, fused))
    for state in spread:
        assert_same_bits(state, alone)


@pytest.mark.parametrize("name", ["2.weight", "2.bias"])
def test_a_write_that_is_undone_after_a_collective_stays_on_its_rank(name):
    def doubling(model, batch):
        model.get_parameter(name).data.mul_(2)
        out = model(batch[0]).detach()
        ddpfn.all_sum(torch.ones(()))
        model.get_parameter(name).data.div_(2)
        return mse(model, (batch[0], batch[1] + out))

    model, more = counting(), (FIVE, ddpfn.with_audit(False))
    state = run(training(model, DATA, 8, *more, optimizer=fused, loss=doubling), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 8), doubling, fused))


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("name", ["2.weight", "2.bias"])
def test_a_write_on_some_rows_is_reported(name, world):
    def shrinking(model, batch):
        if (batch[0] == DATA[23][0]).all(1).any():
            model.get_parameter(name).data.mul_(0.9)
        return mse(model, batch)

    with pytest.raises(RuntimeError, match=rf"Replicas differ after step 3.*'{name}'. on rank 4"):
        run(training(counting(), DATA, 8, FIVE, optimizer=fused, loss=shrinking), world)


@pytest.mark.parametrize("own", [False, True])
def test_a_write_in_validation_is_made_once(own):
    def shrinking(model, batch):
        model[2].weight.data.mul_(0.9)
        model[2].bias.data.mul_(0.9)
        return mse(model, batch)

    model, evaluate = counting(), ddpfn.eval_step(shrinking)
    check = ddpfn.compose(
        (lambda state, batch: evaluate(state, batch)) if own else evaluate,
        ddpfn.with_sharded_sampler(DATA, 24),
        ddpfn.with_audit(False),
    )
    step = training(model, DATA, 12, FIVE, ddpfn.with_validation(check), optimizer=fused, epochs=2)
    optimizer = fused((model := copy.deepcopy(model)).parameters())
    for _ in range(2):
        for batch in batches_of(DATA, 12):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        loss = shrinking(model, DATA[:])
    result = run(step, 2)
    assert_matches(result.state, model)
    close(result.metrics["val_loss"], loss.item())


def test_a_validation_may_train_where_processes_have_unequal_blocks():
    model = counting()
    adapting = ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_sharded_sampler(DATA, 8))
    step = training(model, DATA, 12, FIVE, ddpfn.with_validation(adapting), optimizer=fused)
    losses = []
    plain(model, batches_of(DATA, 12) + batches_of(DATA, 8), optimizer=fused, losses=losses)
    close(run(step, 2).metrics["val_loss"], sum(losses[2:]) / 3)


def test_weights_that_are_not_numbers_are_no_difference():
    step = training(mlp(), DATA, 8, FIVE, loss=lambda *both: mse(*both) * torch.nan)
    assert all(param.isnan().all() for param in run(step, 2).state.params.values())


def replacing(bound):
    """`bound` gives the largest weight that each rank allows."""

    def loss(model, batch):
        model.calls += 1
        model[2].weight.data = model[2].weight.data.clamp(max=bound(model))
        return mse(model, batch)

    return loss


@pytest.mark.filterwarnings("ignore:The model carries")
@pytest.mark.parametrize("world", [1, 2])
def test_a_forward_may_put_equal_values_in_place_of_a_weight(world):
    model, loss = counting(), replacing(lambda _: 5)
    state = run(training(model, DATA, 5, FIVE, loss=loss, optimizer=fused), world).state
    assert_matches(state, plain(model, batches_of(DATA, 5), loss, fused))


@pytest.mark.filterwarnings("ignore:The model carries")
def test_other_values_are_refused_on_any_rank():
    loss = replacing(lambda model: 0 if (model.calls, ddpfn.rank()) == (3, 1) else 5)
    with pytest.raises(RuntimeError, match=r"changed a parameter in place \('2\.weight'\)"):
        run(training(counting(), DATA, 5, FIVE, ddpfn.with_audit(False), loss=loss), 1)


def test_a_step_hook_may_make_a_collective():
    def hooked(params):
        def count(optimizer, *_):
            assert ddpfn.all_sum(torch.ones(())) == ddpfn.world_size()

        (optimizer := fused(params)).register_step_post_hook(count)
        return optimizer

    model = mlp()
    state = run(training(model, DATA, 8, FIVE, optimizer=hooked), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 8), optimizer=fused))


class Cooling(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, model):
        self.model = model
        super().__init__(optimizer)

    def get_lr(self):
        self.model.temperature = 0.9**self.last_epoch
        return self.base_lrs


def test_a_scheduler_that_holds_the_model_reaches_every_rank_and_leaves_its_buffers(tmp_path):
    def cooled(model, batch):
        model.calls += 1
        return mse(model, batch) / model.temperature

    def job(epochs):
        data = ddpfn.with_sharded_sampler(DATA, 8, epochs=epochs)
        saving = ddpfn.with_checkpoints(tmp_path, every=3)
        return ddpfn.compose(ddpfn.train_step(cooled), ddpfn.with_state(state), data, saving, FIVE)

    (model := mlp()).register_buffer("calls", torch.tensor(0))
    scheduler = Cooling(optimizer := fused(model.parameters()), model)
    state = ddpfn.TrainState.create(model, optimizer, scheduler)
    for epochs, world in [(1, 2), (2, 1)]:
        for batch in batches_of(DATA, 8):
            optimizer.zero_grad()
            cooled(model, batch).backward()
            optimizer.step()
            scheduler.step()
        assert_matches(run(job(epochs), world).state, model)
