"""A launch needs no set-up, gets fresh ranks, and leaves nothing."""

import concurrent.futures
import ctypes
import gc
import importlib
import logging
import os
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
from support import (
    asking,
    assert_matches,
    assert_no_process_left,
    batches_of,
    close,
    environment,
    launched,
    mlp,
    plain,
    python,
    rows,
    run,
    script,
    training,
)

import ddpfn

PROGRAM = """
import dataclasses, torch, ddpfn
torch.set_num_threads(2)
torch.randn(600, 600, requires_grad=True).square().sum().backward()

@dataclasses.dataclass
class Batch:
    x: torch.Tensor

def make():
    class Local(torch.nn.Linear):
        pass
    return Local(3, 1)

model = make()
step = ddpfn.compose(
    ddpfn.train_step(lambda model, batch: model(batch.x).square().mean()),
    ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), lr=0.1))),
    ddpfn.with_sharded_sampler(
        torch.ones(5, 3), 2, num_workers=1, collate_fn=lambda rows: Batch(torch.stack(rows))
    ),
)
for _ in range(2):
    state = ddpfn.run_distributed(step, 2).state
    print(state.step, type(state.to_module()) is type(model))
"""


@pytest.mark.slow
def test_from_stdin():
    assert python("-", stdin=PROGRAM) == "3 True\n" * 2


def test_from_a_script_with_no_main_guard(tmp_path):
    assert python(script(tmp_path, PROGRAM)) == "3 True\n" * 2


@pytest.mark.slow
def test_from_a_notebook_with_its_bar_output_and_tracebacks(tmp_path):
    import nbclient
    import nbformat

    failing = (
        "def noisy(state, batch):\n    print('from a rank')\n    return 1 / 0\n"
        "try:\n    ddpfn.run_distributed(ddpfn.with_sharded_sampler([1], 1)(noisy), 1)\n"
        "except ZeroDivisionError as error:\n    print(*error.__notes__)"
    )
    book = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(c) for c in (PROGRAM, failing)]
    )
    nbclient.NotebookClient(book).execute(env=environment(IPYTHONDIR=str(tmp_path)), cwd=tmp_path)
    first, second = ("".join(out.get("text", "") for out in cell.outputs) for cell in book.cells)
    assert first.count("3 True") == 2 and "100%|" in first and "loss=" in first
    assert "from a rank" in second and "return 1 / 0" in second


def test_a_step_that_reads_a_backend_module_runs():
    cudnn = torch.backends.cudnn
    assert asking(lambda: (cudnn.benchmark, torch.backends.cudnn.enabled)) == [(False, True)] * 2


def test_a_lock_that_the_loss_has_captured_is_named():
    guard = threading.Lock()
    with pytest.raises(TypeError, match=r"variable 'guard'.*holds a lock"):
        run(training(mlp(), rows(4), 4, loss=lambda model, batch: guard), 2)


def test_a_captured_lock_is_named_before_launch(monkeypatch):
    guard = threading.Lock()
    monkeypatch.delattr("ddpfn.launch.client.connect")
    with pytest.raises(TypeError, match=r"variable 'guard'.*holds a lock"):
        asking(lambda: guard.locked())


def test_three_launches_at_once():
    jobs = [(mlp(), rows(count)) for count in (7, 8, 9)]
    steps = [training(model, data, 4) for model, data in jobs]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, steps, [2] * 3))
    for result, (model, data) in zip(results, jobs, strict=True):
        assert_matches(result.state, plain(model, batches_of(data, 4)))


def test_each_launch_sees_the_callers_present_surroundings_and_code(tmp_path, monkeypatch):
    def look():
        sys.visits = getattr(sys, "visits", 0) + 1
        return os.getcwd(), os.environ["COLOUR"], importlib.import_module("edited").N, sys.visits

    for n in (1, 22):
        (folder := tmp_path / str(n)).mkdir()
        (folder / "edited.py").write_text(f"N = {n}")
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("COLOUR", f"blue {n}")
        assert asking(look) == [(str(folder), f"blue {n}", n, 1)] * 2


def test_imported_code_sees_the_present_values_of_its_globals(tmp_path, monkeypatch):
    (tmp_path / "knobs.py").write_text("SCALE = 1\n")
    (tmp_path / "maths.py").write_text(
        "import os, threading, knobs\n"
        "DRAWN, LOCK, pid = os.urandom(4), threading.Lock(), None\n"
        "def shift(): return 0\n"
        "def look():\n"
        "    global pid\n"
        "    with LOCK:\n"
        "        pid = pid or os.getpid()\n"
        "    return knobs.SCALE, DRAWN, shift(), pid == os.getpid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    maths = importlib.import_module("maths")
    maths.knobs.SCALE, maths.shift = 3, lambda: 5
    assert asking(maths.look) == [maths.look()] * 2 == asking(maths.look)


def test_a_module_that_is_not_on_the_path_is_found(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("far", script(tmp_path, "def seven(): return 7"))
    monkeypatch.setitem(sys.modules, "far", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert asking(module.seven) == [7, 7]


def test_torchs_settings_are_carried_and_threads_shared_out():
    def look():
        return torch.ones(1).dtype, torch.are_deterministic_algorithms_enabled()

    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        assert asking(look) == [(torch.float64, True)] * 2
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    assert asking(look) == [(torch.float32, False)] * 2
    if "OMP_NUM_THREADS" not in os.environ:
        assert sum(asking(torch.get_num_threads)) <= max(2, os.cpu_count())


def test_output_logs_and_warnings_reach_the_caller(capsys, caplog):
    def speak():
        print(f"out {ddpfn.rank()} é")
        os.write(2, b"raw\n")
        logging.getLogger("mine").warning("logged %d", ddpfn.rank())
        warnings.warn("careful", FutureWarning, stacklevel=1)

    with pytest.warns(FutureWarning, match="careful") as caught:
        asking(speak, 3)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"out {rank} é" for rank in range(3)]
    assert err == "raw\n" * 3 and len(caught) == 1
    assert sorted(caplog.messages) == [f"logged {rank}" for rank in range(3)]


def test_a_warning_with_its_own_arguments_arrives_whole():
    class Odd(UserWarning):
        def __init__(self, what, how):
            super().__init__(f"{what} is {how}")
            self.what = what

    with pytest.warns(Odd, match="^soup is cold$") as caught:
        asking(lambda: warnings.warn(Odd("soup", "cold"), stacklevel=1))
    assert [warning.message.what for warning in caught] == ["soup"]


def test_the_callers_loggers_treat_records_as_in_one_process(capsys, monkeypatch, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging\nlog = logging.getLogger('chatty')\nlog.addHandler(logging.StreamHandler())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging.getLogger("chatty"), "handlers", [])
    monkeypatch.delitem(sys.modules, "chatty", raising=False)
    importlib.import_module("chatty")
    app, quiet = logging.getLogger("app"), logging.getLogger("quiet")
    monkeypatch.setattr(app, "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(quiet, "handlers", [logging.StreamHandler()])
    app.setLevel(logging.INFO)
    quiet.setLevel(logging.ERROR)

    def speak():
        logging.getLogger("app.part").info("shown")
        logging.getLogger("app.part").debug("too low")
        logging.getLogger("quiet").warning("silenced")
        importlib.import_module("chatty").log.warning("once")

    speak()
    assert sorted(capsys.readouterr().err.split()) == ["once", "shown"]
    asking(speak, 1)
    assert sorted(capsys.readouterr().err.split()) == ["once", "shown"]


def test_what_c_code_prints_is_flushed(capsys):
    def speak():
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p  # A stream that PYTHONUNBUFFERED does not affect.
        libc.fputs(b"from C", ctypes.c_void_p(libc.fdopen(1, b"w")))

    asking(speak, 1)
    assert capsys.readouterr().out == "from C"


def test_loader_workers_warn_once_and_log_to_the_caller(capsys, caplog):
    def collate(items):
        warnings.warn("careful", FutureWarning, stacklevel=1)
        logging.getLogger("mine").warning("%s", items if items[0] else "x" * 2_000_000)
        return torch.tensor(items)

    data = ddpfn.with_sharded_sampler(range(4), 2, num_workers=2, collate_fn=collate)
    with pytest.warns(FutureWarning, match="careful") as caught:
        run(data(lambda state, batch: (state, {})), 2)
    assert [w.category for w in caught].count(FutureWarning) == 1
    assert sorted(caplog.messages) == ["[1]", "[2]", "[3]"]
    assert capsys.readouterr().err == "x" * 2_000_000 + "\n"


def test_a_file_that_a_rank_leaves_open_is_flushed(tmp_path):
    def write():
        sys.kept = (tmp_path / "open").open("w")
        sys.kept.write("all of it")

    asking(write, 1)
    assert (tmp_path / "open").read_text() == "all of it"


@pytest.mark.slow
def test_breakpoint_works_at_world_size_one(tmp_path):
    program = """
        import ddpfn
        def step(state, batch):
            secret = 6 * 7
            breakpoint()
            return state, {}
        ddpfn.run_distributed(ddpfn.with_sharded_sampler([1], 1)(step), 1)
        print("finished")
    """
    out = python(script(tmp_path, program), stdin="p secret\nc\n")
    assert "(Pdb) 42" in out and "script.py" in out and "finished" in out
    with pytest.raises(RuntimeError, match="need world size 1"):
        asking(input)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_only_loopback_is_listened_on_and_the_step_is_in_no_named_file(backend):
    def look():
        family = [psutil.Process(), *psutil.Process().parents()[:2]]
        sockets = [c for p in family for c in p.net_connections("all")]
        names = [c.laddr for c in sockets if c.family.name == "AF_UNIX" and c.laddr]
        listening = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
        return listening, names, [f.path for p in family for f in p.open_files()]

    assert asking(look, backend=backend) == [({"127.0.0.1"}, [], [])] * 2


def transport():
    return type(ddpfn.core.context.current().run.group).__name__


def test_shared_memory_is_used_and_falls_back_where_there_is_no_room():
    class Full:
        """Unpickled in each rank, before the groups are made."""

        def __reduce__(self):
            return exec, ("import os; os.posix_fallocate = lambda *_: os.close(-1)",)

    full = Full()
    assert asking(transport) == ["SharedMemoryGroup"] * 2
    assert asking(lambda: full or transport()) == ["DistributedGroup"] * 2


def test_ranks_do_not_spin_when_they_outnumber_the_cores():
    def spin():
        return ddpfn.core.context.current().run.group._poll

    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert asking(spin) == [0, 0]
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_large_dataset_is_shared_between_ranks_not_copied():
    data = torch.ones(100, 1 << 19)  # 200 MB

    def private_megabytes():
        # A page counts as private until both ranks have read it.
        assert ddpfn.all_sum(data.sum()) > 0
        return psutil.Process().memory_full_info().uss >> 20

    assert max(asking(private_megabytes)) < 100


def test_a_launch_from_inside_a_rank_is_explained():
    with pytest.raises(RuntimeError, match="inside a rank"):
        asking(lambda: asking(int))


@pytest.mark.timeout(600)
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "launches", [20, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.long])]
)
def test_many_launches_leak_nothing(launches):
    def usage():
        gc.collect()
        family = [psutil.Process(), *psutil.Process().children()]
        return sum(p.num_fds() for p in family), sum(p.memory_info().rss for p in family) >> 20

    step = training(mlp(), rows(2), 2, loss=lambda model, batch: model(batch[0]).mean())
    for _ in range(10):
        expected = run(step, 2).state.params
    descriptors, megabytes = usage()
    for _ in range(launches):
        close(run(step, 2).state.params, expected, 0)
    assert_no_process_left()
    assert usage()[0] <= descriptors and usage()[1] < megabytes + 10 and not launched()


def test_too_many_ranks_are_refused_before_any_starts(monkeypatch):
    monkeypatch.delattr("ddpfn.launch.client.connect")
    with pytest.raises(ValueError, match=r"world_size must be at most \d+ on one machine"):
        run(training(mlp(), rows(2), 2), 10**6)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("timeout", [1e10, 8e9, sys.maxsize, float("inf"), None])
def test_a_huge_timeout_waits_without_limit(timeout, backend):
    def late():
        time.sleep(0.2 * ddpfn.rank())
        torch.distributed.barrier()
        time.sleep(0.2 * ddpfn.rank())
        return ddpfn.all_sum(torch.ones(())).item()

    assert asking(late, timeout=timeout, backend=backend) == [2, 2]


def test_a_python_without_memfd_create(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; vars(os).pop('memfd_create', None)")
    assert python("-", stdin=PROGRAM, PYTHONPATH=str(tmp_path)) == "3 True\n" * 2


def test_a_users_own_loader_has_workers_with_local_classes_and_no_warning(recwarn):
    class Local(list):
        pass

    data = ddpfn.with_batches(
        lambda shard: torch.utils.data.DataLoader(Local([shard.rank]), num_workers=1)
    )
    step = data(lambda state, batch: (state, {"ids": ddpfn.Gather(batch)}))
    assert run(step, 2).metrics["ids"].tolist() == [0, 1] and not recwarn
