"""Validation, early stopping, the best state and schedules."""

import copy
import itertools

import pytest
import torch
from support import (
    assert_matches,
    assert_same_bits,
    batches_of,
    close,
    every_transport,
    mlp,
    mse,
    plain,
    rows,
    run,
    sgd,
    state_of,
    training,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

DATA, HELD_OUT = rows(11), rows(7)
EVALUATE = ddpfn.compose(ddpfn.eval_step(mse), ddpfn.with_sharded_sampler(HELD_OUT, 5))


def plateau(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


def by_hand(model, every, patience):
    """Plain training with all three, on a held-out loss that soon gets worse."""
    model, losses, best = copy.deepcopy(model), [], None
    scheduler = plateau(optimizer := sgd(model.parameters()))
    for count, batch in enumerate(batches_of(DATA, 4, 20), 1):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        if count % every == 0:
            losses.append(mse(model, HELD_OUT[:]).item())
            scheduler.step(losses[-1])
            best = copy.deepcopy(model) if losses[-1] == min(losses) else best
            if losses.index(min(losses)) + patience < len(losses):
                return model, best, losses
    raise AssertionError("it never stopped")


def job(model, every, *more, order=range(4), **options):
    optimizer = sgd(model.parameters())
    parts = [
        ddpfn.with_validation(EVALUATE, every=every),
        ddpfn.with_early_stopping(patience=3),
        ddpfn.with_best_state(),
        ddpfn.with_schedule("val_loss"),
    ]
    return ddpfn.compose(
        ddpfn.train_step(mse),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, plateau(optimizer))),
        ddpfn.with_sharded_sampler(DATA, 4, epochs=20, **options),
        *(parts[index] for index in order),
        *more,
    )


def assert_as_by_hand(result, model, every):
    last, best, losses = by_hand(model, every, 3)
    assert_matches(result.state, last)
    assert_matches(result.best_state, best)
    close([row["val_loss"] for row in result.history if "val_loss" in row], losses)
    close(result.metrics["val_loss"], losses[-1])


@every_transport
@pytest.mark.parametrize("every", [2, "epoch"])
def test_validation_drives_stopping_the_best_state_and_the_scheduler(runner, every):
    model = mlp()
    assert_as_by_hand(runner(job(model, every), 3), model, 3 if every == "epoch" else every)


def test_under_a_wrapper():
    assert_as_by_hand(run(job(model := mlp(), 2, ddpfn.wrap_with(DDP)), 2), model, 2)


def test_in_any_order():
    model = mlp()
    for order in itertools.permutations(range(4)):
        assert_as_by_hand(simulate(job(model, 2, order=order), 1), model, 2)


@pytest.mark.filterwarnings("ignore:.*has never run")
@pytest.mark.parametrize("every", [2, "epoch"])
def test_all_survive_a_resume_after_every_step(tmp_path, every):
    model, saves = mlp(), ddpfn.with_checkpoints(tmp_path, every=1)
    count = len(simulate(job(model, every), 1).history)
    for steps in range(1, count + 3):
        result = simulate(job(model, every, saves, steps=steps), steps % 3 + 1)
    assert_as_by_hand(result, model, 3 if every == "epoch" else every)
    assert_matches(result.best_state, ddpfn.load_weights(tmp_path, mlp(), best=True), 0)


def test_a_scheduler_that_steps_by_epoch():
    model = mlp()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := sgd(model.parameters()), 1, 0.5)
    start = ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, scheduler))
    data = ddpfn.with_sharded_sampler(DATA, 4, epochs=3)
    result = run(ddpfn.compose(ddpfn.train_step(mse), start, data, ddpfn.with_schedule()), 2)
    for _ in range(3):
        for batch in batches_of(DATA, 4):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        scheduler.step()
    assert_matches(result.state, model)


def test_validation_does_not_disturb_training():
    model = mlp(torch.nn.Dropout())
    both = ddpfn.with_validation(EVALUATE, every=1), ddpfn.with_validation(EVALUATE, prefix="test_")
    watched = simulate(training(model, DATA, 4, *both, steps=5), 2)
    assert_same_bits(watched.state, simulate(training(model, DATA, 4, steps=5), 2).state)
    assert [set(epoch) for epoch in watched.epochs] == [{"loss", "val_loss", "test_loss"}] * 2


def test_a_hook_keeps_whole_states_and_can_pause_a_run(tmp_path):
    def hook(state, moment):
        kept.append(state)
        moment.log({"calls": moment.memory.setdefault("calls", 0)})
        moment.memory["calls"] += 1
        if moment.step == 2:
            moment.stop(resume=True)

    model, kept = mlp(), []
    step = training(
        model, DATA, 4, ddpfn.with_hook(hook, every=1), ddpfn.with_checkpoints(tmp_path, every=9)
    )
    assert simulate(step, 1).state.step == 2
    assert [row["calls"] for row in simulate(step, 1).history] == [0, 1, 2]
    for count, state in enumerate(kept, 1):
        assert_matches(state, plain(model, batches_of(DATA, 4)[:count]))


def test_a_metric_that_does_not_exist_is_an_error_at_the_first_validation():
    watching = (
        ddpfn.with_validation(EVALUATE, every=2),
        ddpfn.with_early_stopping("val_los", mode="min"),
    )
    with pytest.raises(ValueError, match=r"(?s)no metric 'val_los'.*'val_loss'.*in step 2"):
        simulate(training(mlp(), DATA, 4, *watching, epochs=9), 2)
    with pytest.raises(ValueError, match="has no data"):
        ddpfn.with_validation(ddpfn.eval_step(mse))


@pytest.mark.parametrize("stray", [5, "text", {"loss": 1.0}, torch.ones(1), [], True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_hooks_stray_value_is_an_error_before_any_save(tmp_path, stray, nested):
    def note(state, moment):
        return stray if moment.step == 2 else None

    start = state_of(model := mlp())
    step = ddpfn.compose(
        lambda state, batch: (state, {}),
        ddpfn.with_state({"model": start} if nested else start),
        ddpfn.with_sharded_sampler(DATA, 4),
        ddpfn.with_hook(note, every=1),
        ddpfn.with_checkpoints(tmp_path, every=1, keep=1),
    )
    with pytest.raises(TypeError, match=r"with_hook\(note\) returned a"):
        simulate(step, 2)
    close(ddpfn.load_weights(tmp_path, mlp()).state_dict(), model.state_dict(), 0)


def test_a_state_that_a_hook_makes_and_keeps_stays_readable():
    def hook(state, moment):
        grads = {name: torch.zeros_like(p) for name, p in state.params.items()}
        first = state.apply_gradients(grads)
        second = first.apply_gradients(grads)
        kept.extend((one, copy.deepcopy(one.params)) for one in (first, second))
        return second

    kept = []
    simulate(training(mlp(), DATA, 4, ddpfn.with_hook(hook, every=1)), 1)
    assert len(kept) == 6
    for state, params in kept:
        close(state.params, params, 0)


@pytest.mark.filterwarnings("error")
def test_a_hook_may_use_the_model_as_scratch_and_edit_the_states_dicts():
    model = mlp()
    expected = plain(model, batches_of(DATA, 4)[:1], optimizer=lambda p: torch.optim.SGD(p, 0.1))
    expected[2].bias.data.zero_()
    expected = plain(expected, batches_of(DATA, 4)[1:], optimizer=lambda p: torch.optim.SGD(p, 0.3))

    def hook(state, moment):
        model.eval().load_state_dict(state.params)
        if moment.step == 1:
            state.opt_state["groups"][0]["lr"] = 0.3
            state.params["2.bias"] = torch.zeros(2, dtype=torch.float64)

    more = ddpfn.with_hook(hook, every=1)
    step = training(model, DATA, 4, more, optimizer=lambda p: torch.optim.SGD(p, 0.1))
    assert_matches(run(step, 2).state, expected)


def test_steps_is_only_a_cap_in_a_validation():
    def counting(steps):
        count = ddpfn.eval_step(lambda model, batch: {"rows": ddpfn.Sum(len(batch[0]))})
        validation = ddpfn.with_sharded_sampler(HELD_OUT, 3, steps=steps)(count)
        return simulate(training(mlp(), DATA, 4, ddpfn.with_validation(validation)), 2)

    assert [counting(steps).metrics["val_rows"] for steps in (2, 50)] == [6, 7]


@pytest.mark.parametrize("length", [{"steps": 7}, {"epochs": 2}], ids=["mid-epoch", "whole epochs"])
@pytest.mark.parametrize("every", [5, "epoch"])
def test_the_last_weights_are_validated_and_may_be_the_best(tmp_path, every, length):
    model, logged = mlp(), []
    last = plain(model, batches_of(DATA, 4, 3)[: length.get("steps", 6)])
    size = ddpfn.eval_step(lambda model, batch: {"loss": mse(model, batch), "n": ddpfn.Sum(1)})

    def newest_is_best(state, moment):
        moment.log({"score": moment.step})

    parts = [
        ddpfn.with_validation(ddpfn.with_sharded_sampler(HELD_OUT, 5)(size), every=every),
        ddpfn.with_hook(newest_is_best, on="val_loss"),
        ddpfn.with_best_state("score", mode="max"),
        ddpfn.with_checkpoints(tmp_path, every=2),
        ddpfn.with_logging(logged.append),
    ]
    for world in (2, 3):  # The second finds the run finished.
        result = simulate(training(model, DATA, 4, *parts, **length), world)
        for row in (result.metrics, result.history[-1], logged[-1]):
            close(row["val_loss"], mse(last, HELD_OUT[:]).item())
        assert_matches(result.best_state, last)
        assert_matches(result.best_state, ddpfn.load_weights(tmp_path, mlp(), best=True), 0)
    assert not list(tmp_path.glob("set-aside*"))
