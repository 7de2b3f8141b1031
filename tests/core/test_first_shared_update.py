"""Ranks share the state before their first update, so ddpfn makes the optimizer's first slots."""

import re
import threading
import time
from pathlib import Path

import pytest
import torch
from support import batches_of, close, mlp, mse, rows, run, state_of
from torch import nn

import ddpfn

DATA = rows(23)
either_step = pytest.mark.parametrize("own", [False, True], ids=["train_step", "own"])


def stepping(loss, model, optimizer, own, **options):
    def two_lines(state, batch):
        state, grads, metrics = ddpfn.grad(loss)(state, batch)
        return state.apply_gradients(grads), metrics

    return ddpfn.compose(
        two_lines if own else ddpfn.train_step(loss),
        ddpfn.with_state(state_of(model, optimizer)),
        ddpfn.with_sharded_sampler(DATA, 5, **options),
    )


def fused(params):
    *first, last = params
    groups = [{"params": [last]}, {"params": first, "amsgrad": True}]
    return torch.optim.AdamW(groups, 0.001, fused=True)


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
@pytest.mark.parametrize("room", [0, 2, 4, 8])
def test_the_slots_are_those_that_torch_makes(own, room):
    """Each large weight is four shared tensors, and there is `room` for so many."""

    def loss(model, batch):
        from ddpfn.comm.shared_memory import SharedMemoryGroup as Group

        if not hasattr(Group, "made"):
            Group.made, make = iter(range(room)), Group.common_memory
            Group.common_memory = lambda *a: None if next(Group.made, None) is None else make(*a)
        mapped = sum(not param.untyped_storage().resizable() for param in model.parameters())
        return mse(model, batch), {"shared": ddpfn.Max(mapped)}

    torch.manual_seed(0)
    model = Varied().double()
    result = run(stepping(loss, model, fused, own, steps=2), 2)
    optimizer = fused(model.parameters())
    for batch in batches_of(DATA, 5)[:2]:
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    names = {param: name for name, param in model.named_parameters()}
    slots = result.state.opt_state["slots"]
    assert result.metrics["shared"] == room // 4
    assert [(name, *one) for name, one in slots.items()] == [
        (names[param], *one) for param, one in optimizer.state.items()
    ]
    for param, expected in optimizer.state.items():
        close(result.state.params[names[param]], param.detach())
        for key, ours in slots[names[param]].items():
            assert (ours.dtype, ours.stride()) == (expected[key].dtype, expected[key].stride())
            close(ours, expected[key])


@either_step
def test_a_sparse_gradient_is_refused_as_torch_refuses_it(own):
    def loss(model, batch):
        return model(batch[0].gt(0).long()).square().mean()

    model = nn.Sequential(nn.Embedding(1000, 300, sparse=True), nn.Linear(300, 2))
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        run(stepping(loss, model, fused, own), 2)


def private_megabytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@either_step
def test_no_rank_ever_has_all_of_the_moments(own):
    """The weights and the gradient have 40 MB each, and the three moments would add 120."""

    def watch():
        while True:
            seen.append(private_megabytes())
            time.sleep(0.002)

    def loss(model, batch):
        if not seen:
            threading.Thread(target=watch, daemon=True).start()
            while not seen:
                time.sleep(0.002)
        return mse(model, batch), {"growth": ddpfn.Max(max(seen) - seen[0])}

    model, seen = mlp(nn.Linear(6, 2290), nn.Linear(2290, 2290), nn.Linear(2290, 6)), []
    step = ddpfn.with_audit(False)(stepping(loss, model, fused, own, steps=3))
    assert 30 < run(step, 2).metrics["growth"] < 100


@either_step
def test_the_heap_is_trimmed_ever_more_seldom_and_only_by_a_built_in_step(own):
    def loss(model, batch):
        from ddpfn.util import allocator

        trimmed, allocator.trim = len(calls), lambda: calls.append(1)
        calls.clear()
        return mse(model, batch), {"trimmed": ddpfn.Max(trimmed)}

    model, calls = mlp(*map(nn.Linear, (6, 601, 597), (601, 597, 6))), []
    step = ddpfn.with_audit(False)(stepping(loss, model, fused, own, steps=10))
    after = [n for n, row in enumerate(run(step, 2).history) if row["trimmed"]]
    assert after == ([1] if own else [1, 2, 4, 8])  # The first also begins the sharing.
