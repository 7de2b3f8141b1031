"""Users' own transforms of the loss and of the update."""

import copy

import pytest
import torch
from support import (
    assert_matches,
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
    validating,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn import compose, train_step, with_loss, with_update
from ddpfn.testing import assert_equivalent, assert_pure, simulate

DATA = rows(11)


def with_grad_norm(update):
    def measured(state, grads):
        norm = torch.nn.utils.get_total_norm(grads.values())
        state, metrics = update(state, grads)
        return state, {**metrics, "grad_norm": norm, "updates": ddpfn.Sum(1)}

    return measured


def norms_by_hand(model, clip):
    model, norms = copy.deepcopy(model), []
    optimizer = sgd(model.parameters())
    for batch in batches_of(DATA, 5):
        optimizer.zero_grad()
        mse(model, batch).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
    return model, norms


@every_transport
@pytest.mark.parametrize("allreduce", [[], [ddpfn.with_allreduce_metrics()]], ids=["own", "global"])
def test_an_updates_metrics_are_global_and_count_once(runner, allreduce):
    expected, norms = norms_by_hand(model := mlp(), 0.1)
    more = with_update(with_grad_norm), *allreduce, ddpfn.with_no_sync(2)
    result = runner(training(model, DATA, 5, *more, clip=0.1), 3)
    assert_matches(result.state, expected)
    close([row["grad_norm"] for row in result.history], norms)
    close(result.metrics["grad_norm"], sum(norms) / 3)
    assert result.metrics["updates"] == 3


def plus(amount):
    return lambda loss_fn: lambda model, batch: loss_fn(model, batch) + amount * model[0].bias.sum()


def times(factor):
    return lambda loss_fn: lambda model, batch: loss_fn(model, batch) * factor


def on_grads(change):
    return lambda update: (
        lambda state, grads: update(state, {n: change(g) for n, g in grads.items()})
    )


def passing(step):
    return lambda state, batch: step(state, batch)


@pytest.mark.parametrize("between", [[], [passing]], ids=["adjacent", "across a closure"])
@pytest.mark.parametrize("wrapper", [None, DDP, fully_shard])
def test_the_first_is_innermost_and_each_may_come_many_times(between, wrapper):
    model, twice = mlp(), with_loss(times(2))
    transforms = [
        *(with_loss(plus(1)), with_update(on_grads(lambda g: g.clamp(-0.1, 0.1))), *between),
        *(twice, twice, with_update(on_grads(lambda g: g / 8))),
        *([ddpfn.wrap_with(wrapper)] if wrapper else []),
    ]
    expected = copy.deepcopy(model)
    optimizer = sgd(expected.parameters())
    for batch in batches_of(DATA, 5):
        optimizer.zero_grad()
        times(4 / 8)(plus(1)(mse))(expected, batch).backward()
        torch.nn.utils.clip_grad_value_(expected.parameters(), 0.1)
        optimizer.step()
    assert_matches(run(training(model, DATA, 5, *transforms), 2).state, expected)


def test_a_loss_is_wrapped_once_and_in_its_own_step_only():
    def counted(loss_fn):
        wrapped.append(loss_fn)
        return times(3)(loss_fn)

    wrapped, model = [], mlp()
    result = simulate(training(model, DATA, 5, with_loss(counted), validating(mse, DATA)), 1)
    expected = plain(model, batches_of(DATA, 5), times(3)(mse))
    close(result.metrics["val_loss"], mse(expected, DATA[:]).item())
    assert wrapped == [mse]


def test_an_inner_steps_settings_do_not_reach_the_closure_round_it():
    def look(model, batch):
        return {"cast": int(torch.is_autocast_enabled("cpu"))}

    def looking(step):
        def wrapped(state, batch):
            state, values = step(state, batch)
            return state.apply_gradients({}), {**values, **ddpfn.eval_step(look)(state, batch)[1]}

        return wrapped

    state, batch = state_of(mlp(dtype=torch.float32)), rows(3, torch.float32)[:]
    settings = ddpfn.with_autocast(), with_update(with_grad_norm)
    for parts, expected in (((*settings, looking), (0, 1)), ((looking, *settings), (1, 2))):
        values = compose(train_step(mse), *parts)(state, batch)[1]
        assert (values["cast"].compute(), values["updates"].compute()) == expected


def test_an_update_may_read_the_old_state_and_the_unclipped_gradient_afterwards():
    def measuring(update):
        def measured(state, grads):
            new, values = update(state, grads)
            moved = (new.params["0.bias"] - state.params["0.bias"]).norm()
            norm = torch.nn.utils.get_total_norm(grads.values())
            return new, {**values, "moved": moved, "norm": norm}

        return measured

    step = training(model := mlp(), DATA, 5, with_update(measuring), clip=0.1)
    history = simulate(step, 2).history
    assert all(row["moved"] > 0 for row in history)
    close([row["norm"] for row in history], norms_by_hand(model, 0.1)[1])
    assert_pure(step, state_of(model), DATA[:])


def test_assert_equivalent_sees_what_the_optimizer_sees():
    scaled = with_update(on_grads(lambda g: g * ddpfn.world_size()))
    with pytest.raises(AssertionError, match="constant factor of 2"):
        assert_equivalent(training(mlp(), DATA, 5, scaled, optimizer=torch.optim.AdamW))


@pytest.mark.parametrize(
    ("transform", "text"),
    [
        (with_loss(lambda loss_fn: None), "with_loss: <lambda> must return a function"),
        (
            with_update(lambda update: lambda s, g: update(s, g)[0]),
            r"An update must return \(state",
        ),
        (with_update(lambda update: lambda s, g: (None, {})), "returned a NoneType as its state"),
        (with_update(lambda update: lambda s, g: (s, {"loss": 1})), "both report 'loss'"),
    ],
)
def test_a_wrong_wrap_is_explained(transform, text):
    with pytest.raises((TypeError, ValueError), match=text):
        transform(train_step(mse))(state_of(mlp()), DATA[:])


def test_one_with_nothing_to_act_on_is_refused():
    with pytest.raises(ValueError, match=r"would do nothing.*apply_gradients"):
        with_update(with_grad_norm)(ddpfn.eval_step(mse))(state_of(mlp()), DATA[:])


def test_a_skipped_step_has_no_loss_in_the_history_and_a_hook_can_still_read_it():
    def reading(state, moment):
        moment.log({"was NaN": moment.metrics["loss"] != moment.metrics["loss"]})

    data = rows(12)
    data.tensors[0][5] = float("nan")
    more = ddpfn.with_skip_nonfinite(), ddpfn.with_hook(reading, every=1)
    history = simulate(training(mlp(), data, 4, *more), 2).history
    assert [("loss" in row, row["was NaN"]) for row in history] == [(1, 0), (0, 1), (1, 0)]
