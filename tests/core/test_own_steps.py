"""A step of the user's gives in a run what it gives by itself, whenever its update is made."""

import functools
import itertools

import pytest
import torch
from support import (
    adamw,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    run,
    sgd,
    state_of,
)
from torch import nn
from torch.multiprocessing.reductions import reduce_storage, shared_cache

import ddpfn
from ddpfn.state.update import Claim
from ddpfn.testing import simulate

DATA = rows(23)
fused = functools.partial(torch.optim.AdamW, lr=0.01, fused=True)
train = ddpfn.train_step(mse)


def large():
    return mlp(nn.Linear(6, 401), nn.Linear(401, 397), nn.Linear(397, 6))


def job(step, model, optimizer, *more):
    state = ddpfn.with_state(state_of(model, optimizer))
    return ddpfn.compose(step, state, ddpfn.with_sharded_sampler(DATA, 5), *more)


def on_meta(read):
    with torch.device("meta"):
        return read(torch.ones(4, device="cpu"))


READERS = {
    "torch.func": lambda read: torch.func.grad(read)(torch.ones(4)),
    "torch.compile": lambda read: torch.compile(read, backend="eager")(torch.ones(4)),
    "a default device": on_meta,
}


@pytest.mark.parametrize("optimizer", [sgd, adamw, fused], ids=["sgd", "adamw", "fused"])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_new_state_may_first_be_read_under_a_transform(reader, optimizer):
    def step(state, batch):
        new, values = train(state, batch)
        reader(lambda x: (new.params["0.weight"] * x).sum())
        return new, values

    result = simulate(job(step, model := large(), optimizer), 1)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), optimizer=optimizer))


@pytest.mark.parametrize("model", [mlp, large])
def test_tensors_given_to_replace_may_be_used_again_after_the_update(model):
    def step(state, batch):
        mine = {name: param.clone() for name, param in state.params.items()}
        new, values = train(state.replace(params=mine), batch)
        for name, tensor in mine.items():
            tensor.data.neg_().add_(new.params[name])
        return new, values

    result = simulate(job(step, model := model(), sgd), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5)))


def test_a_write_through_numpy_to_the_old_weights_does_not_reach_the_update():
    def step(state, batch):
        mine = {name: torch.from_numpy(p.clone().numpy()) for name, p in state.params.items()}
        new, values = train(state.replace(params=mine), batch)
        mine["2.weight"].numpy().fill(0)
        return new, values

    result = simulate(job(step, model := large(), sgd), 1)
    assert_matches(result.state, plain(model, batches_of(DATA, 5)))


def test_an_update_that_is_put_off_may_have_sparse_slots():
    def loss(model, batch):
        return model((batch[0].abs() * 100).long()).square().mean()

    def step(state, batch):
        return ddpfn.train_step(loss)(state, batch)

    momentum = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    model = nn.Embedding(5000, 64, sparse=True).double()
    result = run(job(step, model, momentum), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), loss, momentum))


@pytest.mark.parametrize("spoil", [torch.Tensor.to_sparse, torch.Tensor.float])
@pytest.mark.parametrize(("make", "runner"), [(mlp, simulate), (large, run)])
def test_a_step_may_catch_the_optimizers_refusal_of_a_gradient(make, runner, spoil):
    def step(state, batch):
        state, grads, values = ddpfn.grad(mse)(state, batch)
        for _ in range(2 * (state.step in (0, 3))):
            with pytest.raises(RuntimeError, match=r"sparse|dtype"):
                state.apply_gradients({name: spoil(grad) for name, grad in grads.items()})
        return state.apply_gradients(grads), values

    result = runner(job(step, model := make(), fused), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), optimizer=fused))


def test_a_write_that_an_update_cannot_be_kept_from_is_refused():
    moment = torch.ones(3, device="meta")  # It stands for a device that has no lazy copies.
    saved = {"slots": {"weight": {"moment": moment}}, "groups": []}
    claim = Claim({"weight": moment.clone()}, saved, set())
    claim.take()
    claim.guard(weights_were_read=True)
    moment.zero_()
    with pytest.raises(RuntimeError, match="changed in place after apply_gradients"):
        claim.clone_shared()


@pytest.mark.parametrize("more", [[], [ddpfn.with_donation()]], ids=["pure", "donating"])
@pytest.mark.parametrize("make", [sgd, adamw, fused], ids=["sgd", "adamw", "fused"])
def test_a_rate_and_a_buffer_that_a_step_edits_in_place_take_effect(make, more):
    def loss(model, batch):
        return mse(model, batch) * model.weight

    def step(state, batch):
        state.opt_state["groups"][0]["lr"] = 0.1 / (state.step + 1)
        state.buffers["weight"].data.fill_(state.step + 1)
        return ddpfn.train_step(loss)(state, batch)

    model = mlp()
    model.register_buffer("weight", torch.ones((), dtype=torch.float64))
    result, optimizer = simulate(job(step, model, make, *more), 2), make(model.parameters())
    for number, batch in enumerate(batches_of(DATA, 5), 1):
        optimizer.param_groups[0]["lr"] = 0.1 / number
        model.weight.fill_(number)
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    assert_matches(result.state, model)


def test_a_step_may_try_again_after_an_error_in_backward():
    def fail(grad):
        raise MemoryError

    def failing(model, batch):
        (hidden := model[0](batch[0])).register_hook(fail)
        return mse(model[1:], (hidden, batch[1]))

    def step(state, batch):
        if state.step == 2:
            with pytest.raises(MemoryError):
                ddpfn.grad(failing)(state, batch)
        return train(state, batch)

    result = simulate(job(step, model := large(), sgd, ddpfn.with_audit(False)), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5)))


def test_a_sum_in_inference_mode_does_not_spoil_later_ones():
    def step(state, batch):
        with torch.inference_mode():
            close(ddpfn.all_sum(torch.ones(3, dtype=torch.float64)).tolist(), [2.0] * 3)
        return train(state, batch)

    assert_matches(run(job(step, model := mlp(), sgd), 2).state, plain(model, batches_of(DATA, 5)))


@pytest.mark.parametrize("model", [mlp, large])
def test_weights_that_another_process_may_have_are_not_overwritten(model):
    def send(state, moment):
        assert all(torch.equal(theirs, then) for theirs, then in sent)
        weight = state.params["0.weight"].share_memory_()
        rebuild, arguments = reduce_storage(weight.untyped_storage())
        shared_cache.clear()  # So that it is mapped again, as by another process.
        theirs = weight.new_empty(0).set_(rebuild(*arguments), 0, weight.shape)
        sent.append((theirs, weight.clone()))

    sent = []
    result = simulate(job(train, model := model(), sgd, ddpfn.with_hook(send, every=1)), 1)
    assert_matches(result.state, plain(model, batches_of(DATA, 5)))


@pytest.mark.parametrize("make", [sgd, fused], ids=["sgd", "fused"])
def test_a_weight_that_a_step_swaps_only_now_and_then_takes_effect(make):
    """In the other steps nothing asks for the weights, so the model keeps those that it has."""

    def step(state, batch):
        if state.step == 3:
            state.params["0.weight"] = state.params["0.weight"] / 2
        return train(state, batch)

    def halving(model, batch):
        if next(count) == 3:
            model[0].weight.data /= 2
        return mse(model, batch)

    result, count = simulate(job(step, model := mlp(), make), 2), itertools.count()
    assert_matches(result.state, plain(model, batches_of(DATA, 5), halving, make))


@pytest.mark.parametrize("goes_back", [True, False])
def test_a_state_whose_late_update_failed_is_never_empty(goes_back):
    def step(state, batch):
        if state.step == 2:
            groups = [group | {"eps": None} for group in state.opt_state["groups"]]
            broken, _ = train(state.replace(opt_state=state.opt_state | {"groups": groups}), batch)
            with pytest.raises(TypeError):
                train(broken, batch)
            for field in ("params", "opt_state"):
                with pytest.raises(RuntimeError, match=r"has no values.*TypeError"):
                    getattr(broken, field)
            if not goes_back:
                return broken, {}
        return train(state, batch)

    composed, batches = job(step, model := large(), adamw), batches_of(DATA, 5)
    if goes_back:
        assert_matches(simulate(composed, 2).state, plain(model, batches, optimizer=adamw))
    else:
        with pytest.raises(RuntimeError, match="has no values"):
            simulate(composed, 2)
