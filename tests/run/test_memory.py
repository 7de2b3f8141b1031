"""A step lets go of the old state at once, and copies only what it keeps."""

import copy
import gc
import time
import weakref

import pytest
import torch
from losses import EXACT, loss_of, network, ragged
from support import (
    adamw,
    asking,
    assert_matches,
    batches_of,
    mlp,
    mse,
    plain,
    rows,
    run,
    sgd,
    state_of,
    training,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

LOSSES = {
    "one term": loss_of(EXACT["ignore_index"]),
    "two terms": loss_of(EXACT["ignore_index"], EXACT["selected"], factors=[1, 1]),
    "gathering": loss_of(lambda m, out, b: ddpfn.all_gather(out).var()),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("micro", [1, 2])
def test_old_states_do_not_pile_up(name, micro):
    def counting(step):
        def counted(state, batch):
            state, metrics = step(state, batch)
            seen.extend(map(weakref.ref, state.params.values()))
            alive = torch.tensor(sum(ref() is not None for ref in seen) / len(state.params))
            return state, {**metrics, "states": ddpfn.Max(alive)}

        return counted

    seen = []
    step = training(network(), ragged(), 7, ddpfn.with_no_sync(micro), loss=LOSSES[name], epochs=6)
    gc.disable()
    try:
        result = simulate(ddpfn.compose(step, counting), 1)
    finally:
        gc.enable()
    assert 1 <= max(row["states"] for row in result.history) <= 3


def wide(width=400):
    return mlp(nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 6))


small_and_large = pytest.mark.parametrize("width", [5, 400])


def stepping(step, model, optimizer=adamw):
    data = ddpfn.with_sharded_sampler(rows(23), 5)
    return ddpfn.compose(step, ddpfn.with_state(state_of(model, optimizer)), data)


def fused(params):
    return torch.optim.AdamW(params, lr=0.01, fused=True)


@pytest.mark.parametrize("optimizer", [sgd, adamw, fused])
@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
def test_a_step_that_keeps_nothing_is_updated_in_place(optimizer, wrap):
    def step(state, batch):
        where = ddpfn.Gather([state.params["2.weight"].data_ptr()][ddpfn.rank() :])
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        return state.apply_gradients(grads), {**metrics, "where": where}

    result = run(ddpfn.compose(stepping(step, model := wide(), optimizer), *wrap), 2)
    assert_matches(result.state, plain(model, batches_of(rows(23), 5), optimizer=optimizer))
    # gloo's threads may still hold what DDP's backward used, which is then rightly copied.
    where = result.metrics["where"]
    moves = [n for n in range(1, len(where)) if where[n] != where[n - 1]]
    assert wrap or moves == []


@pytest.mark.parametrize("optimizer", [sgd, adamw, fused])
def test_a_small_state_that_no_one_reads_is_updated_in_place(optimizer):
    def loss(model, batch):
        return mse(model, batch), {"where": ddpfn.Gather([model[2].weight.data_ptr()])}

    def step(state, batch):
        state, grads, metrics = ddpfn.grad(loss)(state, batch)
        return state.apply_gradients(grads), metrics

    result = run(stepping(step, model := wide(5), optimizer), 1)
    assert_matches(result.state, plain(model, batches_of(rows(23), 5), optimizer=optimizer))
    # The run itself reads the state after the first step, to compare the ranks.
    assert len(set(result.metrics["where"][2:])) == 1


@small_and_large
@pytest.mark.parametrize("optimizer", [sgd, fused])
def test_states_that_are_first_read_after_the_run_are_as_they_were(optimizer, width):
    def step(state, batch):
        if state.step % 2:
            kept.append(state.replace(seed=1))
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        return state.apply_gradients(grads), metrics

    kept, model, batches = [], wide(width), batches_of(rows(23), 5)
    simulate(stepping(step, model, optimizer), 1)
    assert [state.step for state in kept] == [1, 3]
    for state in kept:
        assert_matches(state, plain(model, batches[: state.step], optimizer=optimizer))


@small_and_large
@pytest.mark.parametrize("keep", [torch.Tensor.detach, lambda weight: weight.detach().numpy()])
def test_a_weight_that_the_loss_keeps_stays_as_it_was(keep, width):
    def loss(model, batch):
        kept.append((keep(model[2].weight), model[2].weight.detach().clone()))
        return mse(model, batch)

    def step(state, batch):
        state, grads, metrics = ddpfn.grad(loss)(state, batch)
        return state.apply_gradients(grads), metrics

    kept = []
    simulate(stepping(step, wide(width), fused), 1)
    assert len(kept) == 5 and all(torch.equal(torch.as_tensor(one), then) for one, then in kept)


KEEPERS = {
    "the state": (lambda state: state, lambda kept: kept.params["2.weight"]),
    "a tensor": (lambda state: state.params["2.weight"], lambda kept: kept),
    "a view": (lambda state: state.params["2.weight"][1:].T, lambda kept: kept),
    "an array": (lambda state: state.params["2.weight"].numpy(), torch.from_numpy),
    "a slot": (
        lambda s: s.opt_state["slots"].get("2.weight", {}).get("exp_avg"),
        lambda kept: kept,
    ),
}


@small_and_large
@pytest.mark.parametrize("what", KEEPERS)
def test_whatever_a_step_keeps_stays_as_it_was(what, width):
    def step(state, batch):
        if (one := keep(state)) is not None:
            kept.append((one, read(one).clone()))
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        return state.apply_gradients(grads), metrics

    (keep, read), kept, model = KEEPERS[what], [], wide(width)
    state = simulate(stepping(step, model, fused), 2).state
    assert_matches(state, plain(model, batches_of(rows(23), 5), optimizer=fused))
    assert len(kept) >= 8 and all(torch.equal(read(one), then) for one, then in kept)


@small_and_large
@pytest.mark.parametrize(
    "meddle",
    [
        lambda old, new, grads, batch: [grad.zero_() for grad in grads.values()],
        lambda old, new, grads, batch: [grad.data.zero_() for grad in grads.values()],
        lambda old, new, grads, batch: [grad.numpy().fill(0) for grad in grads.values()],
        lambda old, new, grads, batch: grads.clear(),
        lambda old, new, grads, batch: old.apply_gradients({n: -g for n, g in grads.items()}),
        lambda old, new, grads, batch: ddpfn.rank() or copy.deepcopy(new).params["0.bias"],
        lambda old, new, grads, batch: ddpfn.grad(
            lambda model, b: mse(model, b) + new.params["0.bias"].sum()
        )(old, batch),
    ],
    ids=["zero_", "data", "numpy", "clear", "another update", "one rank reads", "a loss reads"],
)
def test_nothing_that_a_step_does_afterwards_changes_its_update(meddle, width):
    def step(state, batch):
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        new = state.apply_gradients(grads).replace(extras={"seen": state.step})
        meddle(state, new, grads, batch)
        return new, metrics

    state = simulate(stepping(step, model := wide(width)), 2).state
    assert_matches(state, plain(model, batches_of(rows(23), 5), optimizer=adamw))


def test_a_wait_in_torch_distributed_keeps_nothing_of_its_callers_alive():
    def waits():
        local = torch.ones(3)
        time.sleep(0.6 * ddpfn.rank())  # The watchdog looks at rank 0 several times meanwhile.
        torch.distributed.barrier()
        return weakref.ref(local)

    assert asking(lambda: waits()() is None, timeout=4) == [True, True]
