"""Updates of a large model on real ranks, whatever a step keeps, reads or writes."""

import copy
import multiprocessing
import threading
import time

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
    state_of,
    training,
    validating,
)
from torch import nn

import ddpfn
from ddpfn.testing import simulate

DATA = rows(23)


def wide(*middle):
    return mlp(nn.Linear(6, 401), *middle, nn.Linear(401, 397), nn.Linear(397, 6))


def fused(params):
    *first, last = params
    return torch.optim.AdamW([{"params": first}, {"params": [last], "lr": 0.1}], 0.01, fused=True)


@pytest.mark.parametrize(("world", "clip"), [(2, None), (3, None), (4, 0.3)])
def test_processes_give_the_bits_of_simulated_ranks_across_a_resume(world, clip, tmp_path):
    model, options = wide(), {"optimizer": fused, "clip": clip, "epochs": 2}
    more = ddpfn.with_no_sync(2), validating(mse, DATA), ddpfn.with_best_state()
    saving = ddpfn.with_checkpoints(tmp_path, every=3)
    run(training(model, DATA, 5, *more, saving, steps=4, **options), world)
    result = run(training(model, DATA, 5, *more, saving, **options), world)
    apart = simulate(training(model, DATA, 5, *more, **options), world)
    assert_same_bits(result.state, apart.state)
    assert_same_bits(result.best_state, apart.best_state)
    assert_matches(result.state, plain(model, batches_of(DATA, 5, 2), optimizer=fused, clip=clip))


@pytest.mark.filterwarnings("ignore:The model carries")
def test_a_view_that_the_model_keeps_of_a_weight_follows_its_updates():
    def loss(model, batch):
        if model.row is None:
            model.row = model[2].weight.detach()[0]
        return mse(model, batch) * model.row.square().sum()

    (model := wide()).row = None
    state = run(training(model, DATA, 5, loss=loss, optimizer=fused), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 5), loss, fused))


def test_a_validation_step_of_ones_own_may_keep_the_state():
    def keeping(step):
        def kept(state, batch):
            states.append((state, state.params["2.weight"].clone()))
            assert all(torch.equal(one.params["2.weight"], then) for one, then in states)
            return step(state, batch)

        return kept

    model, states = wide(), []
    check = ddpfn.compose(ddpfn.eval_step(mse), keeping, ddpfn.with_sharded_sampler(DATA, 23))
    step = training(
        model, DATA, 5, ddpfn.with_validation(check, every=3), optimizer=fused, epochs=2
    )
    assert_matches(run(step, 2).state, plain(model, batches_of(DATA, 5, 2), optimizer=fused))


@pytest.mark.parametrize("start", [0, 1, 3])
def test_a_forward_that_writes_to_its_weights(start):
    def shrinking(model, batch):
        model.calls += 1
        if model.calls > start:
            model[2].weight.data[7].mul_(0.9)
        return mse(model, batch)

    model = wide()
    model.register_buffer("calls", torch.tensor(0))
    options = {"optimizer": fused, "loss": shrinking, "epochs": 2}
    result = run(training(model, DATA, 5, ddpfn.with_audit(False), **options), 2)
    expected = plain(model, batches_of(DATA, 5, 2), shrinking, fused)
    assert_matches(result.state, expected)


@pytest.mark.parametrize("call", [1, 2, 4])
def test_a_write_by_one_rank_is_still_reported(call):
    def restarting(model, batch):
        calls.append(None)
        if len(calls) == call and ddpfn.rank():
            model[2].weight.data[7, 3] = 1
        return mse(model, batch)

    options, calls = {"optimizer": fused, "loss": restarting}, []
    with pytest.raises(RuntimeError, match=r"Replicas differ"):
        run(training(wide(), DATA, 5, ddpfn.with_audit(False), **options), 2)


def test_a_validation_that_trains_gets_whole_gradients():
    model = wide()
    adapting = ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_sharded_sampler(DATA, 12))
    step = training(model, DATA, 5, ddpfn.with_validation(adapting), optimizer=fused)
    optimizer, losses = fused((model := copy.deepcopy(model)).parameters()), []
    for batch in batches_of(DATA, 5) + batches_of(DATA, 12):
        optimizer.zero_grad()
        (loss := mse(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    close(run(step, 2).metrics["val_loss"], (12 * losses[-2] + 11 * losses[-1]) / 23)


@pytest.mark.parametrize("clip", [None, 0.3])
def test_virtual_ranks_give_the_same_bits_on_any_number_of_processes(clip):
    model, options = wide(), {"optimizer": fused, "clip": clip, "epochs": 2}
    step = training(model, DATA, 7, ddpfn.with_virtual_ranks(5), **options)
    alone, *split = (run(step, world) for world in (1, 2, 3))
    for result in split:
        assert_same_bits(result.state, alone.state)
    assert_matches(alone.state, plain(model, batches_of(DATA, 7, 2), optimizer=fused, clip=clip))


def test_virtual_ranks_follow_a_write_that_begins_late():
    def clamping(model, batch):
        model.calls += 1
        if model.calls > 3:
            model[2].weight.data.clamp_(-0.03, 0.03)
        return mse(model, batch)

    model = wide()
    model.register_buffer("calls", torch.tensor(0))
    more = ddpfn.with_virtual_ranks(4), ddpfn.with_audit(False)
    result = run(training(model, DATA, 8, *more, optimizer=fused, loss=clamping, epochs=3), 2)
    expected = plain(model, batches_of(DATA, 8, 3), clamping, fused)
    assert_matches(result.state, expected)


def test_virtual_ranks_follow_a_write_that_comes_with_a_new_term():
    def clamping(model, batch):
        model.calls += 1
        if model.calls <= 7:
            return mse(model, batch)
        model[2].weight.data.clamp_(-0.03, 0.03)
        return mse(model, batch) + model(batch[0]).abs().mean()

    model = wide()
    model.register_buffer("calls", torch.tensor(0))
    more = ddpfn.with_virtual_ranks(4)
    result = run(training(model, DATA, 12, more, optimizer=fused, loss=clamping, epochs=5), 2)
    expected = plain(model, batches_of(DATA, 12, 5), clamping, fused)
    assert_matches(result.state, expected)


def own(model, before=None, after=None, *more, at=4, **options):
    """A step of a user's, which calls `before(state, grads)` and `after(new)` in step `at`."""

    def step(state, batch):
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        if before and state.step + 1 == at:
            before(state, grads)
        new = state.apply_gradients(grads)
        if after and state.step + 1 == at:
            after(new)
        return new, metrics

    state = ddpfn.with_state(state_of(model, fused))
    return ddpfn.compose(step, state, ddpfn.with_sharded_sampler(DATA, 5, **options), *more)


@pytest.mark.parametrize("world", [2, 3])
def test_a_step_of_ones_own_across_a_resume(world, tmp_path):
    def looking(state, grads):
        assert all(one.isfinite().all() for one in (*state.params.values(), *grads.values()))

    model, saving = wide(), ddpfn.with_checkpoints(tmp_path, every=3)
    more = looking, None, ddpfn.with_no_sync(2), validating(mse, DATA)
    run(own(model, *more, saving, steps=6), world)
    result = run(own(model, *more, saving, epochs=2), world)
    assert_same_bits(result.state, simulate(own(model, *more, epochs=2), world).state)
    assert_matches(result.state, plain(model, batches_of(DATA, 5, 2), optimizer=fused))


class Residual(nn.Linear):
    """A deep chain of plain layers would magnify rounding errors."""

    def forward(self, x):
        return x + super().forward(x) / 10


@pytest.mark.parametrize("how", ["built-in", "own", "virtual"])
def test_many_parameters_of_middling_size(how):
    hidden = [Residual(201, 201) for _ in range(14)]
    model = mlp(nn.Linear(6, 201), *hidden, nn.Linear(201, 6))
    more = [ddpfn.with_virtual_ranks(4)] * (how == "virtual")
    built_in = training(model, DATA, 5, *more, optimizer=fused)
    step = own(model) if how == "own" else built_in
    result = run(step, 3)
    assert_same_bits(result.state, simulate(step, 3).state)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), optimizer=fused))


@pytest.mark.parametrize(
    "take",
    [
        lambda state: state,
        lambda state: state.params["2.weight"][5],
        lambda state: state.params["2.weight"].numpy(),
        lambda state: state.opt_state["slots"]["2.weight"]["exp_avg"],
        lambda state: state.opt_state["slots"]["2.weight"]["step"],
        lambda state: state.params["2.bias"],
    ],
    ids=["state", "view", "array", "moment", "counter", "small"],
)
def test_what_one_rank_keeps_of_an_old_state_stays_as_it_was(take):
    def values(one):
        return torch.as_tensor(one.params["2.weight"] if hasattr(one, "params") else one)

    def keep(state, grads):
        if ddpfn.rank():
            kept.append((one := take(state), values(one).clone()))

    def checking(step):
        def checked(state, batch):
            assert all(torch.equal(values(one), then) for one, then in kept)
            return step(state, batch)

        return checked

    model, kept = wide(), []
    result = run(own(model, keep, None, checking, epochs=2), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5, 2), optimizer=fused))


def test_one_rank_may_read_the_new_state_early():
    model = wide()
    expected = plain(model, batches_of(DATA, 5)[:4], optimizer=fused)
    step = own(model, None, lambda new: ddpfn.rank() or assert_matches(new, expected), epochs=2)
    result = run(step, 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5, 2), optimizer=fused))


def test_one_rank_may_read_the_first_new_state():
    result = run(own(model := wide(), None, lambda new: ddpfn.rank() or new.params, at=1), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), optimizer=fused))


def test_a_write_to_the_old_weights_does_not_reach_the_first_update():
    def keep(state, grads):
        old.append(state.params["2.weight"])
        old[0].numpy()  # After this, torch can make no lazy copy of it.

    old = []
    result = run(own(model := wide(), keep, lambda new: old.pop().zero_(), at=1), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), optimizer=fused))


@pytest.mark.parametrize("what", ["weight", "moment", "gradient"])
def test_a_write_by_a_step_takes_effect_once(what):
    def halve(weight, moment, gradient):
        {"weight": weight, "moment": moment, "gradient": gradient}[what].data.mul_(0.5)

    def in_ddpfn(state, grads):
        moment = state.opt_state["slots"]["2.weight"]["exp_avg"]
        halve(state.params["2.weight"], moment, grads["2.weight"])

    result = run(own(model := wide(), in_ddpfn), 2)
    optimizer, weight = fused(model.parameters()), model[2].weight
    for number, batch in enumerate(batches_of(DATA, 5)):
        optimizer.zero_grad()
        mse(model, batch).backward()
        if number == 3:
            halve(weight, optimizer.state[weight]["exp_avg"], weight.grad)
        optimizer.step()
    assert_matches(result.state, model)


@pytest.mark.parametrize(
    "change",
    [
        lambda grads: grads["2.weight"].data[0].add_(1),
        lambda grads: grads.update({"2.weight": grads["2.weight"] + 1}),
        lambda grads: grads.pop("2.weight"),
    ],
    ids=["data", "replaced", "dropped"],
)
def test_gradients_that_differ_between_ranks_are_still_reported(change):
    with pytest.raises(RuntimeError, match=r"Replicas differ"):
        run(own(wide(), lambda state, grads: ddpfn.rank() and change(grads)), 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_a_step_forks_keeps_the_state_of_that_step():
    def fork(state, grads):
        def compare(weight, then):
            later.wait(60)
            raise SystemExit(int((weight.numpy() != then).any()))

        context, weight = multiprocessing.get_context("fork"), state.params["2.weight"]
        later = context.Event()
        child = context.Process(target=compare, args=(weight, weight.numpy().copy()))
        child.start()
        children.append((child, later))

    def joining(step):
        def joined(state, batch):
            for child, later in children:
                later.set()
                child.join()
                assert child.exitcode == 0
            return step(state, batch)

        return joined

    children = []
    result = run(own(model := wide(), fork, None, joining), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5), optimizer=fused))


def test_a_weight_that_is_moved_to_shared_memory_goes_on_training():
    step = own(model := wide(), lambda state, grads: state.params["2.weight"].share_memory_())
    assert_matches(run(step, 2).state, plain(model, batches_of(DATA, 5), optimizer=fused))


def test_a_write_to_the_old_state_does_not_reach_the_new_one():
    def keep(state, grads):
        old.append(state.params["2.weight"])

    old = []
    step = own(model := wide(), keep, lambda new: old.pop().data.zero_())
    assert_matches(run(step, 2).state, plain(model, batches_of(DATA, 5), optimizer=fused))


def test_a_thread_may_read_the_new_state_after_its_step_has_returned():
    def read_later(new):
        if ddpfn.rank():
            time.sleep(0.6)
        else:
            threading.Timer(0.3, lambda: new.params).start()

    result = run(own(model := wide(), None, read_later, epochs=2), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 5, 2), optimizer=fused))


either_step = pytest.mark.parametrize("by_hand", [False, True], ids=["train_step", "own"])


def stepping(loss, model, optimizer, by_hand, **options):
    def two_lines(state, batch):
        state, grads, metrics = ddpfn.grad(loss)(state, batch)
        return state.apply_gradients(grads), metrics

    return ddpfn.compose(
        two_lines if by_hand else ddpfn.train_step(loss),
        ddpfn.with_state(state_of(model, optimizer)),
        ddpfn.with_sharded_sampler(DATA, 5, **options),
    )


class Varied(nn.Module):
    """It has two large weights, one that is never used, a scalar, and a weight out of order."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.turned = nn.Parameter(torch.randn(4, 4).T)
        self.unused = nn.Linear(401, 401)
        self.layers = mlp(*map(nn.Linear, (6, 401, 397, 401), (401, 397, 401, 6)))

    def forward(self, x):
        return self.scale * self.layers(x @ self.turned)


@either_step
def test_the_slots_are_those_that_torch_makes(by_hand):
    model = Varied().double()
    result = run(stepping(mse, model, fused, by_hand, steps=2), 2)
    optimizer = fused(model.parameters())
    for batch in batches_of(DATA, 5)[:2]:
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    names = {param: name for name, param in model.named_parameters()}
    slots = result.state.opt_state["slots"]
    assert [(name, *one) for name, one in slots.items()] == [
        (names[param], *one) for param, one in optimizer.state.items()
    ]
    for param, expected in optimizer.state.items():
        close(result.state.params[names[param]], param.detach())
        for key, ours in slots[names[param]].items():
            assert (ours.dtype, ours.stride()) == (expected[key].dtype, expected[key].stride())
            close(ours, expected[key])


@either_step
def test_a_sparse_gradient_is_refused_as_torch_refuses_it(by_hand):
    def loss(model, batch):
        return model(batch[0].gt(0).long()).square().mean()

    model = nn.Sequential(nn.Embedding(1000, 300, sparse=True), nn.Linear(300, 2))
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        run(stepping(loss, model, fused, by_hand), 2)
