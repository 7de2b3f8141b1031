"""Checks that each of two ranks makes for itself, in one start-up. See test_torchrun.py."""

import datetime
import os
import sys
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import (
    assert_matches,
    batches_of,
    functional_step,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
    two_lines,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import get_worker_info

import ddpfn

RANK = int(os.environ["RANK"])


def total(dataset, size=8, **options):
    data = ddpfn.with_sharded_sampler(dataset, size, **options)
    return data(lambda state, batch: (state, {"sum": ddpfn.Sum(batch[0].sum())}))


def numbers(order):
    return torch.utils.data.TensorDataset(torch.as_tensor(order))


class Noisy:
    """Its augmentation has a seed of its own, and it may be read only in a worker."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        assert get_worker_info()
        return index, np.random.default_rng().random()


def said(step):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = run(step, 2)
    return result.metrics.get("sum"), [str(w.message) for w in caught if "rows" in str(w.message)]


def other_arguments_are_refused():
    whole = numbers(range(32))
    for step, text in [
        (total(numbers(range(32 - 2 * RANK))), "dataset size is 32 on rank 0 and 30 on rank 1"),
        (total(whole, lengths=[1 + RANK] * 32), "checksum of the lengths is"),
        (total(whole, 8 + RANK), "batch size is 8 on rank 0 and 9 on rank 1"),
        (total(whole, shuffle=True, seed=RANK), "data seed is 0 on rank 0 and 1 on rank 1"),
    ]:
        for each in (step, ddpfn.with_virtual_ranks(2)(step)):
            with pytest.raises(ValueError, match=text):
                run(each, 2)


def other_rows_are_noticed():
    torch.manual_seed(RANK)
    split = total(numbers(torch.randperm(32)))
    for step in (split, training(mlp(), rows(4), 4, ddpfn.with_validation(split))):
        warned = ["other rows on rank 1 than on rank 0 (row[0]" in text for text in said(step)[1]]
        assert warned == [True] * (RANK == 0)
    assert said(total(numbers(range(32)), seed=RANK)) == (496, [])
    assert said(total(Noisy(), num_workers=1, shuffle=True, epochs=2)) == (496, [])


def a_rank_that_fails_and_lives_on_is_not_waited_for():
    for backend, error in [("gloo", KeyError("mine")), ("shm", SystemExit(2))]:

        def step(state, batch, error=error):
            if RANK:
                raise error
            return state, {"all": ddpfn.all_sum(1)}

        text = None if RANK else f"Rank 1 failed first, with {type(error).__name__}"
        with pytest.raises(type(error) if RANK else ConnectionError, match=text):
            run(ddpfn.with_sharded_sampler(range(2), 2)(step), 2, backend=backend, timeout=None)
        assert run(total(numbers(range(32))), 2, backend=backend).metrics == {"sum": 496}


def a_loop_needs_on_ranks():
    torch.manual_seed(0)
    expected, step = plain(mlp(), batches_of(rows(23), 7)), ddpfn.train_step(mse)
    torch.manual_seed(RANK)
    state = state_of(mlp())

    def main(step=step, state=state):
        for batch in batches_of(rows(23), 7):
            state, _ = step(state, [column[RANK::2] for column in batch])
        return {"state": state, "rank": RANK}

    tensors = {"weight": torch.ones(2, 4).double()}
    for given in [(), (two_lines,), (functional_step(summed=True), tensors)]:
        with pytest.raises(RuntimeError, match=r"ddpfn.on_ranks\(function, 2\)"):
            main(*given)
    value = ddpfn.on_ranks(main, 2, device="cpu")
    assert_matches(value["state"], expected)
    assert value["rank"] == 0
    # What is meant for one process still works.
    ddpfn.eval_step(mse)(state, rows(3)[:])
    ddpfn.testing.assert_pure(step, state, rows(3)[:])
    ddpfn.testing.assert_equivalent(training(mlp(), rows(5), 5))
    assert ddpfn.testing.simulate(main, 1)["rank"] == RANK


def timeouts_of_torchs_groups():
    groups = dist.group.WORLD, chosen
    return [g._get_backend(torch.device("cpu")).options._timeout.seconds for g in groups]


def the_timeout_holds_in_the_scripts_own_group():
    def loss(model, batch):
        assert timeouts_of_torchs_groups() == [4, 99]
        value = mse(model, batch)
        if RANK:
            value.register_hook(lambda _: time.sleep(100))
        return value

    with pytest.raises(TimeoutError, match=r"(?s)after 4 s waiting for rank 1.*sleep\(100\)"):
        run(training(mlp(), rows(4), 4, ddpfn.wrap_with(DDP), loss=loss), 2, timeout=4)
    assert timeouts_of_torchs_groups() == [1800, 99]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    chosen = dist.new_group(timeout=datetime.timedelta(seconds=99))
    other_arguments_are_refused()
    other_rows_are_noticed()
    a_loop_needs_on_ranks()
    a_rank_that_fails_and_lives_on_is_not_waited_for()
    the_timeout_holds_in_the_scripts_own_group()
    print("all held", file=sys.stderr)
