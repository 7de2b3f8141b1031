"""Which device and backend each rank gets, and how a run on a device fails."""

import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from accelerator import KIND, MODULE, only_strict, run
from support import environment, free_port, mlp, mse, rows, script, training, wait_until

import ddpfn


def asking(fn, world, **options):
    step = ddpfn.compose(
        lambda state, batch: (state, {"answers": ddpfn.Gather([fn()])}),
        ddpfn.with_sharded_sampler(range(world), world),
    )
    return ddpfn.run_distributed(step, world, **options).metrics["answers"]


def seat():
    import strict_device

    return strict_device.claimed(), ddpfn.device().type, dist.get_backend_config()


@only_strict
def test_the_default_is_a_device_each_with_its_own_backend():
    assert asking(seat, 3) == [(n, KIND, "cpu:gloo,strict:strictccl") for n in range(3)]


@only_strict
@pytest.mark.parametrize(
    ("options", "claimed"), [({"backend": "gloo"}, [0, 1]), ({"device": f"{KIND}:2"}, [2, 2])]
)
def test_gloo_serves_any_device(options, claimed):
    def summed():
        return seat()[0], "strictccl" in seat()[2], ddpfn.all_sum(torch.ones(1, device=KIND)).item()

    assert asking(summed, 2, **options) == [(n, False, 2) for n in claimed]


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (MODULE.device_count() + 1, {}, "devices are needed, and there are"),
        (1, {"device": f"{KIND}:99"}, "100 .* devices are needed"),
        (1, {"backend": "shm"}, f"backend must be .* on {KIND}"),
        (
            2,
            {"device": f"{KIND}:0", "backend": "nccl"},
            "must be 'gloo' on one .* that ranks share",
        ),
        (1, {"device": "abacus"}, "cannot run on device='abacus'"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(size, options, message):
    with pytest.raises(ValueError, match=message):
        ddpfn.run_distributed(training(mlp(), rows(5), 5), size, **options)


PROGRAM = """
    import os, sys, strict_device, torch.distributed as dist, ddpfn
    from support import *

    def loss(model, batch):
        if sys.argv[2] == "fail":
            raise KeyError("the cause")
        return mse(model, batch)

    dist.distributed_c10d._abort_process_group = lambda: print("aborted")
    device = sys.argv[1].format(rank=os.environ["RANK"])
    ddpfn.run_distributed(training(mlp(), rows(5), 5, loss=loss), 2, device=device)
    print("seat", strict_device.claimed(), dist.get_backend_config())
"""


def joined(folder, device, local_ranks=(None, None), mode="work"):
    """What each of two ranks prints, when a launcher has started them."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command, processes = [sys.executable, script(folder, PROGRAM), device, mode], []
    for rank, local in enumerate(local_ranks):
        own = {"RANK": str(rank)} | ({} if local is None else {"LOCAL_RANK": str(local)})
        env = environment(GLOO_SOCKET_IFNAME="lo", **shared, **own)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=env, **pipes))
    try:
        return [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@only_strict
@pytest.mark.parametrize(
    "device", ["strict", pytest.param("strict:{rank}", marks=pytest.mark.slow)]
)
def test_under_a_launcher_ranks_get_a_device_each_and_its_backend(device, tmp_path):
    for rank, text in enumerate(joined(tmp_path, device)):
        assert f"seat {rank} cpu:gloo,strict:strictccl" in text


@only_strict
def test_ranks_that_would_take_one_device_by_accident_are_refused(tmp_path):
    for text in joined(tmp_path, "strict", local_ranks=(0, 0)):
        assert "ranks 0, 1 would all take the same strict device" in text


@only_strict
@pytest.mark.slow
def test_after_a_failure_the_group_is_aborted_and_not_waited_for(tmp_path):
    for text in joined(tmp_path, "strict", mode="fail"):
        assert "the cause" in text and "aborted" in text


@only_strict
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_rank_that_waits_on_its_device_names_the_late_one():
    def stuck(state, moment):
        import strict_device

        # To the host, a sum that a device is still waiting in is an event that does not come.
        strict_device.stalled = ddpfn.rank() == 0
        time.sleep(3600)

    step = training(mlp(), rows(8), 4, ddpfn.with_hook(stuck, every=1), loss=mse)
    with pytest.raises(RuntimeWarning, match=r"for rank 1, in .* of step 1"):
        run(step, 2, timeout=6)


@only_strict
def test_a_stalled_sum_is_reported_before_the_backend_would_end_the_process():
    def stuck(state, moment):
        import strict_device

        strict_device.stalled = ddpfn.rank() == 0
        time.sleep(3600)

    step = training(mlp(), rows(8), 4, ddpfn.with_hook(stuck, every=1), loss=mse)
    with pytest.warns(RuntimeWarning), pytest.raises(TimeoutError, match="for rank 1") as caught:
        run(step, 2, timeout=3)
    assert "in stuck" in str(caught.value)


@only_strict
def test_ranks_connect_at_the_start_and_the_watchdog_asks_their_own_device():
    def main():
        import strict_device

        connected = strict_device.events[:]
        wait_until(lambda: strict_device.askers)
        backend = dist.group.WORLD._get_backend(ddpfn.device())
        assert {"allreduce_", "allgather_"} <= set(connected)
        assert strict_device.askers == {("ddpfn watchdog", 0)}  # None, if it had selected none.
        return backend.options._timeout.total_seconds()

    assert ddpfn.on_ranks(main, 2, device=KIND, timeout=10) == 130
