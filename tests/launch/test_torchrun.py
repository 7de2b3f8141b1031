"""The same script under torchrun, and in a process group that exists."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from support import (
    batches_of,
    close,
    environment,
    free_port,
    mlp,
    plain,
    rows,
    script,
    wait_until,
)

PROGRAM = """
    import os, pathlib, signal, sys, time, torch, ddpfn
    from support import *

    mode, rank = sys.argv[1], int(os.environ["RANK"])
    if mode in ("existing", "absent"):
        store = f"file://{os.getcwd()}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    if mode == "absent":
        ddpfn.launch.startup.WARN_AFTER, ddpfn.launch.startup.LIMIT = 1, 2
        time.sleep(3600 * (rank == 0))

    def loss(model, batch):  # The audit is off, since this counts its calls in a file.
        with open(f"calls{rank}", "a") as file:
            file.write("x")
        if rank == 1 and os.path.getsize("calls1") == 4:
            if mode == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if mode == "raise":
                raise KeyError("the first cause")
            if mode == "stall":
                pathlib.Path("stalled").touch()
                time.sleep(3600)
        if mode == "barrier":
            time.sleep([0, 3600, 0.5][rank])
            torch.distributed.barrier()
        return mse(model, batch)

    torch.manual_seed(rank)
    extra = [ddpfn.with_checkpoints("saved", every=2)] if mode == "die" else []
    logging = ddpfn.with_logging(ddpfn.logs.CSV("log.csv"))
    step = training(mlp(), rows(23), 5, *extra, logging, ddpfn.with_audit(False), loss=loss)
    for _ in range(2 if mode in ("plain", "existing") else 1):
        size = int(os.environ.get("WORLD_SIZE", 2))
        result = ddpfn.run_distributed(step, size, timeout=float(os.environ.get("TIMEOUT", 600)))
    torch.save((result.state.params, result.metrics), f"result{rank}")
    try:
        ddpfn.run_distributed(step, 3)
    except ValueError as error:
        print(error)
    assert torch.distributed.is_initialized()
"""


@contextlib.contextmanager
def started(folder, commands, envs=({}, {})):
    path = script(folder, PROGRAM)
    processes = [
        subprocess.Popen(
            [str(path) if part is PROGRAM else str(part) for part in command],
            cwd=folder,
            env=environment(**{"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command, env in zip(commands, envs, strict=False)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            kill_tree(process)
            process.stdout.close()
            process.wait()


def kill_tree(process):
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def torchrun(mode, *options):
    return [sys.executable, "-m", "torch.distributed.run", *options, PROGRAM, mode]


def two_nodes(mode, address="127.0.0.1"):
    shared = "--nnodes=2", f"--master-addr={address}", f"--master-port={free_port()}"
    return [torchrun(mode, *shared, f"--node-rank={node}") for node in range(2)]


def bare_ranks(mode, size=2, **extra):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    envs = [{"RANK": str(rank), **shared, **extra} for rank in range(size)]
    return [[sys.executable, PROGRAM, mode]] * size, envs


def assert_finished(folder, processes):
    for process in processes:
        out = process.communicate()[0]
        assert process.returncode == 0 and "world_size is 3, but this process is one of 2" in out, (
            out
        )
    torch.manual_seed(0)
    expected = plain(mlp(), batches_of(rows(23), 5)).state_dict()
    (first, metrics), (second, same) = (torch.load(folder / f"result{rank}") for rank in range(2))
    close([first, second], [expected, expected])
    assert metrics == same


def test_two_nodes_on_loopback(tmp_path):
    with started(tmp_path, two_nodes("plain")) as nodes:
        assert_finished(tmp_path, nodes)


@pytest.mark.slow
def test_a_process_group_that_exists(tmp_path):
    commands = [[sys.executable, PROGRAM, "existing"]] * 2
    with started(tmp_path, commands, [{"RANK": "0"}, {"RANK": "1"}]) as ranks:
        assert_finished(tmp_path, ranks)


@pytest.mark.slow
def test_a_restart_costs_only_the_steps_since_the_last_save(tmp_path):
    options = "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"
    with started(tmp_path, [torchrun("die", *options)]) as nodes:
        assert_finished(tmp_path, nodes)
    assert (tmp_path / "calls1").read_text() == "x" * (4 + 3)
    logged = [line.split(",")[0] for line in (tmp_path / "log.csv").read_text().splitlines()]
    assert logged == ["step", *"12345"]


def test_every_rank_learns_the_first_cause(tmp_path):
    with started(tmp_path, *bare_ranks("raise")) as ranks:
        zero, one = (rank.communicate()[0] for rank in ranks)
    assert "Rank 1 failed first, with KeyError: 'the first cause'" in zero
    assert "KeyError: 'the first cause'" in one and "Raised on rank 1, in step 4" in one


def test_a_stall_names_the_late_rank_and_its_stack(tmp_path):
    with started(tmp_path, *bare_ranks("stall", TIMEOUT="3")) as ranks:
        out = ranks[0].communicate()[0]
    assert "has waited 1 s for rank 1" in out
    assert "waiting for rank 1" in out and "time.sleep(3600)" in out


@pytest.mark.slow
def test_a_rank_that_waits_too_is_not_blamed_for_a_stall(tmp_path):
    with started(tmp_path, *bare_ranks("barrier", 3, TIMEOUT="4")) as ranks:
        for rank in ranks[::2]:
            assert "waiting for rank 1, in" in rank.communicate()[0]


@pytest.mark.slow
def test_a_rank_that_never_calls_is_named(tmp_path):
    with started(tmp_path, *bare_ranks("absent", TIMEOUT="1")) as ranks:
        out = ranks[1].communicate()[0]
    assert "has waited 1 s for rank 0 to call run_distributed" in out
    assert "Timed out after 2 s waiting for rank 0 to call run_distributed" in out


@pytest.mark.slow
def test_other_data_a_caught_failure_and_a_stall_in_the_scripts_own_group(tmp_path):
    commands = [[sys.executable, "-m", "joined_ranks"]] * 2
    with started(tmp_path, commands, bare_ranks("")[1]) as (zero, one):
        wait_until(lambda: zero.poll() is not None or one.poll() is not None, 150)
        one.kill()  # It has stalled on purpose.
        out = zero.communicate()[0]
        assert "all held" in out, out + one.communicate()[0]


@pytest.fixture
def namespaces():
    """Two hosts joined by a cable, which share nothing else of the network."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    names = [f"ddpfn-{os.getpid()}-{side}" for side in "ab"]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for host, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{host}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


@pytest.mark.parametrize(
    "mode", ["once", pytest.param("stall", marks=pytest.mark.slow)], ids=["whole", "a node killed"]
)
def test_across_two_network_namespaces(tmp_path, namespaces, mode):
    commands = [
        ["ip", "netns", "exec", name, *command]
        for name, command in zip(namespaces, two_nodes(mode, "10.77.0.1"), strict=True)
    ]
    with started(tmp_path, commands, [{"GLOO_SOCKET_IFNAME": "wire"}] * 2) as nodes:
        if mode == "once":
            assert_finished(tmp_path, nodes)
        else:
            wait_until((tmp_path / "stalled").exists)
            kill_tree(nodes[1])
            out = nodes[0].communicate(timeout=120)[0]
            assert nodes[0].returncode and "lost another rank" in out
