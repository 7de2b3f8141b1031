"""However a run ends, it keeps its last whole step. A resume gives what an unbroken run does."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from support import (
    RUNNERS,
    Crash,
    adamw,
    assert_matches,
    assert_no_process_left,
    assert_same_bits,
    batches_of,
    close,
    environment,
    every_transport,
    mlp,
    mse,
    per_block,
    plain,
    report,
    rows,
    run,
    script,
    state_of,
    training,
    untimed,
    wait_until,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

import ddpfn
from ddpfn import with_checkpoints
from ddpfn.testing import simulate

DATA, HELD_OUT = rows(11), rows(7)
BATCHES = batches_of(DATA, 4, epochs=3)


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


class Rows:
    def __init__(self, fail):
        self.fail = fail

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        self.fail("row", index)
        return DATA[index]


def job(model, folder, log, *more, bug=None, own_step=False, every=100):
    """Three epochs of three steps, with all that a resume must restore.

    `bug` is a place, a number that the place must give, and the rank that fails there or None.
    """

    def fail(place, number):
        if bug and bug[:2] == (place, number) and bug[2] in (None, ddpfn.rank()):
            raise Crash(place)

    def loss(model, batch):
        step = int(model.clock)
        fail("forward", step)
        out = model(batch[0])
        out.register_hook(lambda _: fail("backward", step))
        value = nn.functional.mse_loss(out, batch[1])
        return value, {"mean": ddpfn.Gather(batch[1] + step, then=then)}

    def then(targets):
        fail("then", int(targets.mean().round()))
        return targets.mean().item()

    def validation(model, batch):
        fail("validation", int(model.clock))
        return mse(model, batch)

    def tick(state, moment):
        moment.memory.setdefault("calls", []).append(moment.step)
        state.opt_state["groups"][0]["lr"] *= 0.9
        fail("hook", moment.step)
        moment.log({"calls": len(moment.memory["calls"])})
        return state.replace(buffers={"clock": state.buffers["clock"] + 1})

    def own(step):
        def counting(state, batch):
            state.extras["begun"] = state.extras.get("begun", 0) + 1
            new, values = step(state, batch)
            fail("after the update", state.step)
            return new, values

        return counting

    return ddpfn.compose(
        ddpfn.train_step(loss),
        *[own] * own_step,
        ddpfn.with_state(state_of(model, adamw)),
        ddpfn.with_sharded_sampler(Rows(fail), 4, epochs=3),
        ddpfn.with_validation(ddpfn.with_sharded_sampler(HELD_OUT, 7)(ddpfn.eval_step(validation))),
        ddpfn.with_best_state(),
        ddpfn.with_hook(tick, every=1),
        ddpfn.with_logging(log.append),
        *([with_checkpoints(folder, every=every)] if folder else []),
        *more,
    )


def clocked():
    model = mlp()
    model.register_buffer("clock", torch.zeros((), dtype=torch.float64))
    return model


def by_hand(model, steps):
    def optimizer(params):
        (made := adamw(params)).register_step_post_hook(slow_down)
        return made

    def slow_down(optimizer, *_):
        optimizer.param_groups[0]["lr"] *= 0.9

    (model := plain(model, BATCHES[:steps], optimizer=optimizer)).clock += steps
    return model


def assert_resumes(model, folder, log, *more, runner=simulate, **options):
    result = runner(job(model, folder, log, *more, **options), 3)
    assert_matches(result.state, by_hand(model, 9))
    whole = simulate(job(model, None, whole_log := [], **options), 1)
    close((result.history, result.epochs), (whole.history, whole.epochs))
    close(untimed(log), untimed(whole_log))
    assert result.state.extras == whole.state.extras
    close(result.best_state.params, whole.best_state.params)


#: Each bug, and the step that it leaves.
BUGS = {
    "forward": (("forward", 4, None), 4),
    "forward on one rank": (("forward", 4, 1), 4),
    "forward after an epoch": (("forward", 3, 0), 3),
    "backward": (("backward", 4, None), 4),
    "a row": (("row", 10, None), 2),
    "validation": (("validation", 5, None), 6),
    "the last validation on one rank": (("validation", 8, 1), 9),
    "then": (("then", 4, None), 6),
    "the last then": (("then", 7, None), 9),
    "a hook": (("hook", 5, None), 5),
    "a hook on one rank after a new best": (("hook", 3, 1), 3),
    "after the update on one rank": (("after the update", 4, 1), 4),
}


@every_transport
@pytest.mark.parametrize(("bug", "kept"), BUGS.values(), ids=BUGS)
def test_an_error_keeps_the_last_whole_step(runner, bug, kept, tmp_path):
    model, log, options = clocked(), [], {"own_step": bug[0] == "after the update"}
    with pytest.raises(Crash, match=bug[0]) as caught:
        runner(job(model, tmp_path, log, bug=bug, **options), 2)
    assert saved(tmp_path) == [kept] and f"resumes from {tmp_path}" in report(caught.value)
    expected = dict(by_hand(model, kept).named_parameters())
    close(caught.value.result.state.params, expected)
    assert_resumes(model, tmp_path, log, **options)


@pytest.mark.parametrize("runner", [run, simulate], ids=["shm", "simulated"])
def test_an_error_in_one_ranks_backward(runner, tmp_path):
    with pytest.raises(Crash):
        runner(job(model := clocked(), tmp_path, log := [], bug=("backward", 4, 1)), 3)
    assert saved(tmp_path) == [4]
    assert_resumes(model, tmp_path, log)


def data_parallel_mesh():
    return torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "other"))


@pytest.mark.parametrize(
    ("more", "world"),
    [
        (ddpfn.wrap_with(DDP), 2),
        (ddpfn.wrap_with(per_block), 2),
        (ddpfn.with_virtual_ranks(3), 2),
        (ddpfn.with_mesh(data_parallel_mesh, "data"), 4),
        (ddpfn.with_donation(), 5),
    ],
    ids=["ddp", "fsdp", "virtual ranks", "a mesh", "donation"],
)
@pytest.mark.parametrize("name", ["forward", "a row", "the last then", "a hook"])
def test_under_wrappers_and_other_layouts(more, world, name, tmp_path):
    (bug, kept), model, log = BUGS[name], clocked(), []
    runner = functools.partial(run, backend="gloo" if world == 5 else None)
    with pytest.raises(Crash):
        runner(job(model, tmp_path, log, more, bug=bug), world)
    assert saved(tmp_path) == [kept]
    shared = [more] if "wrap_with" in repr(more) else []
    assert_resumes(model, tmp_path, log, *shared, runner=run if shared else simulate)


def test_a_sharded_epoch_is_saved_although_one_rank_leaves_the_others_waiting(tmp_path):
    step = job(
        model := clocked(),
        tmp_path,
        log := [],
        ddpfn.wrap_with(per_block),
        bug=("validation", 5, 1),
        every="epoch",
    )
    with pytest.raises(Crash) as caught:
        run(step, 2, timeout=3)
    assert saved(tmp_path) == [3, 6] and "last steps may be lost" in report(caught.value)
    assert_no_process_left()
    assert_resumes(model, tmp_path, log)


def test_a_metric_that_was_misspelt(tmp_path):
    def step(metric):
        evaluate = ddpfn.with_sharded_sampler(DATA, 7)(ddpfn.eval_step(mse))
        watching = ddpfn.with_validation(evaluate), ddpfn.with_best_state(metric)
        return training(model, DATA, 4, *watching, with_checkpoints(tmp_path, every="epoch"))

    model = mlp()
    with pytest.raises(ValueError, match="no metric 'valid_loss'"):
        run(step("valid_loss"), 2)
    result = simulate(step("val_loss"), 3)
    assert not [c for c in result.collectives if c.kind == "gradients"]
    for state in (
        result.best_state,
        ddpfn.TrainState.create(ddpfn.load_weights(tmp_path, mlp(), best=True)),
    ):
        assert_matches(state, plain(model, BATCHES[:3]))


@pytest.mark.parametrize("through", ["data", "an operator"])
@pytest.mark.parametrize("who", ["a hook", "a step", "a forward"])
@pytest.mark.filterwarnings("ignore:The step has captured the iterator calls")
def test_a_state_that_was_half_changed_in_place_is_not_saved(who, through, tmp_path):
    def spoil(weight, count):
        (weight.data if through == "data" or who == "a forward" else weight).mul_(0.5)
        if count == 4:
            raise Crash

    def own(step):
        return lambda state, batch: spoil(state.params["0.bias"], state.step) or step(state, batch)

    def loss(model, batch):
        spoil(model[0].bias, next(calls))
        return mse(model, batch)

    (model := mlp())[0].bias.requires_grad_(False)
    calls, hook = (
        iter(range(99)),
        ddpfn.with_hook(lambda s, m: spoil(s.params["0.bias"], m.step), every=1),
    )
    more = {"a hook": [hook], "a step": [own], "a forward": []}[who]
    saves, loss = with_checkpoints(tmp_path, every=3), mse if more else loss
    with pytest.raises(Crash) as caught:
        simulate(training(model, DATA, 2, *more, saves, loss=loss), 1)
    assert saved(tmp_path) == [3] and "may have been changed in place" in report(caught.value)


@pytest.mark.filterwarnings("ignore:The step has captured the iterator calls")
def test_a_teacher_that_begins_to_move_late_is_not_saved_half_updated(tmp_path):
    def loss(model, batch):
        if (count := next(calls)) >= 2:
            model[0].bias.data.mul_(0.5)
        if count == 4:
            raise Crash
        return mse(model, batch)

    (model := mlp())[0].bias.requires_grad_(False)
    calls = iter(range(99))
    with pytest.raises(Crash):
        simulate(training(model, DATA, 2, with_checkpoints(tmp_path, every=3), loss=loss), 1)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize(
    "change",
    [
        lambda state, memory: state.opt_state["slots"]["0.bias"]["momentum_buffer"].mul_(0.5),
        lambda state, memory: memory.setdefault("by class", {n: [] for n in range(1001)})[5].append(
            1
        ),
    ],
    ids=["a slot", "deep in a large memory"],
)
def test_a_hook_that_cannot_be_undone_is_not_run_twice(change, tmp_path):
    def hook(state, moment):
        change(state, moment.memory)
        if moment.step == 4:
            raise Crash

    more = ddpfn.with_hook(hook, every=1), with_checkpoints(tmp_path, every=3)
    with pytest.raises(Crash):
        simulate(training(mlp(), DATA, 2, *more), 2)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize("place", ["validation", "hook", "sink"])
def test_an_error_while_a_run_closes_inside_an_epoch(place, tmp_path):
    def go(folder, log, bug=None):
        def fail(here, when=True):
            if here == bug and when:
                raise Crash

        def noisy(state, moment):
            fail("hook", moment.step == 5)
            moment.log({"noise": torch.rand(()).item(), "score": moment.step})

        def sink(row):
            fail("sink", row["step"] == 5)
            log.append(row)

        def check(state, batch):
            fail("validation", state.step == 5)
            return ddpfn.eval_step(mse)(state, batch)

        hooks = (
            ddpfn.with_validation(ddpfn.with_sharded_sampler(HELD_OUT, 7)(check)),
            ddpfn.with_hook(noisy),
        )
        more = ddpfn.with_best_state("score", mode="max"), ddpfn.with_logging(sink)
        return simulate(
            training(model, DATA, 4, *hooks, *more, with_checkpoints(folder, every=9), steps=5), 2
        )

    model, log = mlp(), []
    for _ in range(2):
        with pytest.raises(Crash) as caught:
            go(tmp_path / "broken", log, place)
        assert caught.value.result.state.step == 5
    go(tmp_path / "broken", log)
    go(tmp_path / "whole", whole_log := [])
    assert untimed(log) == untimed(whole_log) and "epoch_val_loss" in log[-1]
    best = ddpfn.load_weights(tmp_path / "broken", mlp(), best=True)
    close(best.state_dict(), plain(model, BATCHES[:5]).state_dict())


def test_a_rank_that_is_only_busy_is_waited_for(tmp_path):
    def hook(state, moment):
        ddpfn.run.endings._PATIENCE_TO_SAVE = 0
        if ddpfn.rank():
            raise Crash
        time.sleep(1)

    with pytest.raises(Crash):
        run(training(mlp(), DATA, 4, ddpfn.with_hook(hook), with_checkpoints(tmp_path, every=9)), 2)
    assert saved(tmp_path) == [3]


def test_an_error_that_is_pickled_leaves_its_result_behind():
    def fail(state, moment):
        raise FloatingPointError("diverged")

    (model := mlp()).unpicklable = lambda: None
    with pytest.raises(FloatingPointError) as caught:
        run(training(model, DATA, 4, ddpfn.with_hook(fail)), 2)
    copied = pickle.loads(pickle.dumps(caught.value))
    assert report(copied) == report(caught.value) and not hasattr(copied, "result")
    assert caught.value.result.state.step == 3


def test_an_update_that_fails_half_way_is_not_saved(tmp_path):
    class Failing(torch.optim.SGD):
        def step(self):
            super().step()
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps == 3:
                raise Crash

    saves = with_checkpoints(tmp_path, every=99)
    with pytest.raises(Crash) as caught:
        simulate(training(mlp(), DATA, 2, saves, optimizer=Failing), 2)
    assert saved(tmp_path) == [] and not hasattr(caught.value, "result")


class Stream(IterableDataset):
    def __init__(self, fails_after):
        self.fails_after = fails_after

    def __iter__(self):
        for index in range(9):
            if index == self.fails_after:
                raise Crash
            yield from [DATA[index]] * (index < 8)


@pytest.mark.parametrize("fails_after", [5, 8], ids=["in the middle", "at its end"])
@pytest.mark.parametrize("sharded", [True, False])
def test_a_stream_that_fails(fails_after, sharded, tmp_path):
    def step(stream):
        def own(shard):
            return ([part[shard.rank :: 2] for part in batch] for batch in DataLoader(stream, 4))

        data = ddpfn.with_batches(own, epochs=2)
        data = ddpfn.with_sharded_sampler(stream, 4, epochs=2) if sharded else data
        saves = with_checkpoints(tmp_path, every=99)
        return ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_state(state_of(model)), data, saves)

    model = mlp()
    with pytest.raises(Crash):
        run(step(Stream(fails_after)), 2)
    assert saved(tmp_path) == [fails_after // 4]
    result = run(step(Stream(None)), 2)
    assert_matches(result.state, plain(model, BATCHES[:2] * 2))
    assert len(result.epochs) == 2


@every_transport
def test_a_sink_that_fails_once(runner, tmp_path):
    class Log(list):
        def append(self, row):
            if row["step"] == 2:
                raise Crash
            super().append(row)

    with pytest.raises(Crash) as caught:
        runner(job(model := clocked(), tmp_path, log := Log()), 2)
    assert saved(tmp_path) == [caught.value.result.state.step] and len(log) == 1
    assert_resumes(model, tmp_path, list(log))


@every_transport
@pytest.mark.parametrize("row", [1, 9])
def test_without_checkpoints_a_sinks_error_carries_the_result(runner, row):
    def sink(values):
        if values["step"] == row:
            raise Crash

    with pytest.raises(Crash) as caught:
        runner(training(model := mlp(), DATA, 4, ddpfn.with_logging(sink), epochs=3), 2)
    result = caught.value.result
    assert row <= len(result.history) and "`result` has the run" in report(caught.value)
    assert_matches(result.state, plain(model, BATCHES[: len(result.history)]))


@every_transport
def test_without_checkpoints_the_last_validations_error_carries_the_result(runner):
    with pytest.raises(Crash) as caught:
        runner(job(model := clocked(), None, [], bug=("validation", 8, 1)), 2)
    close(caught.value.result.state.params, dict(by_hand(model, 9).named_parameters()))
    assert caught.value.result.best_state.step in (3, 6)


def test_an_error_keeps_its_own_attribute_of_that_name():
    def fail(state, moment):
        error = Crash()
        error.result = "its own"
        raise error

    with pytest.raises(Crash) as caught:
        run(training(mlp(), DATA, 4, ddpfn.with_hook(fail)), 2)
    assert caught.value.result == "its own" and caught.value.ddpfn_result.state.step == 3


@pytest.mark.parametrize("where", ["metric", "extras"])
def test_what_cannot_be_pickled_does_not_lose_the_finished_state(where):
    def odd(step):
        def with_a_lock(state, batch):
            state, values = step(state, batch)
            if where == "extras":
                return state.replace(extras={"odd": threading.Lock()}), values
            return state, {"odd": ddpfn.Gather(batch[1], then=lambda _: threading.Lock())}

        return with_a_lock

    with pytest.raises(TypeError, match=r"\['odd'\] cannot be sent") as caught:
        run(training(model := mlp(), DATA, 4, odd, epochs=3), 2)
    assert_matches(caught.value.result.state, plain(model, BATCHES))


@pytest.mark.parametrize("bad", [lambda: ddpfn.Sum(1), lambda: ddpfn.Gather([threading.Lock()])])
def test_a_metric_that_cannot_be_merged_costs_only_its_own_epoch(bad, tmp_path):
    def step(mended):
        def loss(model, batch):
            odd = ddpfn.Gather([1]) if mended or batch[0].sum() not in sums else bad()
            return mse(model, batch), {"odd": odd}

        return training(model, DATA, 4, with_checkpoints(tmp_path, every=2), loss=loss, epochs=2)

    model, sums = mlp(), [DATA.tensors[0][6:8].sum()]
    with pytest.raises(TypeError, match=r"Use one kind|cannot pickle"):
        run(step(mended=False), 2)
    assert saved(tmp_path) == [2]
    with pytest.warns(UserWarning, match="'odd' is left out of this epoch"):
        result = simulate(step(mended=True), 2)
    assert_matches(result.state, plain(model, BATCHES[:6], losses=(losses := [])))
    close([row["loss"] for row in result.history], losses)
    assert [list(epoch) for epoch in result.epochs] == [["loss"], ["loss", "odd"]]


def test_a_full_disk_does_not_lose_the_state(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("ddpfn.checkpoint.folder.sync", full)
    with pytest.raises(OSError, match="could not save step 3") as caught:
        simulate(training(model := mlp(), DATA, 4, with_checkpoints(tmp_path, every=9)), 2)
    assert_matches(caught.value.result.state, plain(model, BATCHES[:3]))


def test_a_kill_while_a_checkpoint_is_replaced(tmp_path):
    saves = with_checkpoints(tmp_path, every=1, keep=1)
    simulate(training(model := mlp(), DATA, 4, saves, steps=2), 2)
    (tmp_path / "step-00000002").rename(tmp_path / "being-replaced-step-00000002")
    result = simulate(training(model, DATA, 4, saves), 2)
    assert [c.step for c in result.collectives if c.kind == "gradients"] == [3]


INTERRUPTED = """
    import pathlib, signal, sys
    from support import *
    def waiting(state, moment):
        if moment.step == 4:
            pathlib.Path("begun").touch()
            wait_until(pathlib.Path("go on").exists)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.manual_seed(0)
    more = ddpfn.with_hook(waiting, every=1), ddpfn.with_checkpoints("run", every=10**6)
    RUNNERS[sys.argv[1]](training(mlp(nn.Dropout()), rows(999), 2, *more, num_workers=1), 2)
"""


@pytest.mark.parametrize(
    ("runner", "presses"),
    [
        ("shm", 1),
        ("shm", 2),
        pytest.param("simulated", 1, marks=pytest.mark.slow),
        pytest.param("simulated", 2, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_saves_and_a_second_ends_at_once(runner, presses, tmp_path):
    command, log = [sys.executable, script(tmp_path, INTERRUPTED), runner], tmp_path / "stderr"
    options = {"cwd": tmp_path, "env": environment(), "start_new_session": True}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, **options) as caller:
        try:
            wait_until((tmp_path / "begun").exists)
            os.killpg(caller.pid, signal.SIGINT)  # As a terminal does.
            wait_until(lambda: "Press it again" in log.read_text())
            os.killpg(caller.pid, signal.SIGINT) if presses == 2 else (tmp_path / "go on").touch()
            assert caller.wait(60) == -signal.SIGINT
        finally:
            caller.kill()
    assert len(saved(tmp_path / "run")) == 2 - presses
    if presses == 1:
        torch.manual_seed(0)
        [count], model = saved(tmp_path / "run"), mlp(nn.Dropout())
        step = training(model, rows(999), 2, steps=count + 2)
        resumed = RUNNERS[runner](with_checkpoints(tmp_path / "run", every=99)(step), 2)
        assert_same_bits(resumed.state, RUNNERS[runner](step, 2).state)
        assert count < 400
