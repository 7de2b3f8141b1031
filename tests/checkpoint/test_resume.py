"""A resumed run ends as the uninterrupted one does."""

import collections
import contextlib
import dataclasses
import json
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from support import (
    ROOT,
    Crash,
    adamw,
    assert_matches,
    assert_same_bits,
    batches_of,
    close,
    crash_after,
    environment,
    mlp,
    mse,
    plain,
    rows,
    run,
    script,
    state_of,
    training,
    wait_until,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import ddpfn
from ddpfn import with_checkpoints
from ddpfn.testing import simulate


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def numbered(count):
    return TensorDataset(*rows(count).tensors, torch.arange(count))


def with_ids(model, batch):
    return mse(model, batch), {"ids": ddpfn.Gather(batch[2], then=lambda ids: ids.tolist())}


@pytest.mark.parametrize("how", ["crash", "steps"])
@pytest.mark.parametrize("stop", range(1, 7))
def test_stop_after_each_step_and_resume_at_any_world_size(tmp_path, how, stop):
    model, data, losses = mlp(), numbered(11), []
    orders = [torch.randperm(11, generator=torch.Generator().manual_seed(e)) for e in range(2)]
    batches = [data[part] for order in orders for part in order.split(4)]
    expected = plain(model, batches, optimizer=adamw, losses=losses)

    def step(folder, *more, **options):
        options |= {"loss": with_ids, "optimizer": adamw, "shuffle": True, "epochs": 2}
        return training(model, data, 4, with_checkpoints(folder, every=1), *more, **options)

    with contextlib.suppress(Crash):
        first = tmp_path / "first"
        run(step(first, crash_after(stop)) if how == "crash" else step(first, steps=stop), 2)
    for world in (1, 2, 3):
        folder = shutil.copytree(first, tmp_path / str(world))
        result = (run if world == 3 else simulate)(step(folder, ddpfn.with_no_sync(world)), world)
        assert_matches(result.state, expected)
        assert [row["loss"] for row in result.history] == pytest.approx(losses, abs=1e-9)
        assert [epoch["ids"] for epoch in result.epochs] == [order.tolist() for order in orders]
        close(result.metrics["loss"], (4 * losses[3] + 4 * losses[4] + 3 * losses[5]) / 11)


@pytest.mark.parametrize("stop", [1, 3, 4])
def test_dropout_and_a_sampler_resume_bit_for_bit(tmp_path, stop):
    model, data = mlp(nn.Dropout(), dtype=torch.float32), rows(11, torch.float32)
    sampler = WeightedRandomSampler([1.0] * 11, 11, generator=torch.Generator().manual_seed(3))

    def step(*more, **options):
        return training(model, data, 4, *more, epochs=3, sampler=sampler, **options)

    run(step(with_checkpoints(tmp_path, every=99), steps=stop), 2)
    resumed, whole = run(step(with_checkpoints(tmp_path, every=99)), 2), run(step(), 2)
    assert_same_bits(resumed.state, whole.state)
    assert (resumed.history, resumed.epochs) == (whole.history, whole.epochs)


class Watched(TensorDataset):
    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


def test_skipped_rows_are_not_loaded_and_a_finished_run_returns_at_once(tmp_path, capsys):
    model, data = mlp(), Watched(*numbered(100).tensors)

    def go(**options):
        data.loaded = []
        saves = with_checkpoints(tmp_path, every=1, keep=2)
        return simulate(training(model, data, 40, saves, loss=with_ids, **options), 2)

    first = go(steps=2)
    assert capsys.readouterr().err == ""
    assert go(steps=2).metrics == first.metrics and data.loaded == []
    assert "step-00000002 is the end of this run, so there is nothing" in capsys.readouterr().err
    whole = go()
    assert data.loaded == [*range(80, 100)]
    assert_same_bits(go().state, whole.state)
    assert data.loaded == []
    assert_matches(go(epochs=2).state, plain(model, batches_of(rows(100), 40, 2)))
    assert saved(tmp_path) == [5, 6]
    with pytest.raises(ValueError, match="past the end"):
        go()


def test_an_iterable_resumes_at_another_world_size(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (data[index] for index in range(11))

    model, data, saves = mlp(), rows(11), with_checkpoints(tmp_path, every=1)
    simulate(training(model, Stream(), 4, saves, steps=2), 2)
    result = simulate(training(model, Stream(), 4, saves, epochs=2), 3)
    assert_matches(result.state, plain(model, batches_of(data, 4, 2)))


def test_a_self_sharded_source_changes_world_size_only_between_epochs(tmp_path):
    def step(**options):
        source = ddpfn.with_batches(
            lambda shard: DataLoader(data, 6 // shard.world_size, sampler=shard.sampler(data)),
            **options,
        )
        start = ddpfn.with_state(state_of(model))
        return ddpfn.compose(
            ddpfn.train_step(mse), start, source, with_checkpoints(tmp_path, every=1)
        )

    model, data = mlp(), rows(17)
    simulate(step(steps=2), 2)
    with pytest.raises(ValueError, match="world size is 2, not 3"):
        simulate(step(), 3)
    simulate(step(), 2)
    assert_matches(simulate(step(epochs=2), 3).state, plain(model, batches_of(data, 6, 2)))


@dataclasses.dataclass(frozen=True)
class Counters:
    seen: int = 0


class Longest:
    def __init__(self, words):
        self.words = words

    def merge(self, other):
        return Longest(self.words | other.words)

    def compute(self):
        return sorted(self.words)


def test_scheduler_extras_layouts_and_metrics_of_any_kind_survive(tmp_path, monkeypatch):
    import torchmetrics

    def step(state, batch):
        state, metrics = ddpfn.train_step(mse)(state, batch)
        extras = state.extras | {"counters": Counters(state.extras["counters"].seen + 1)}
        total = torchmetrics.SumMetric()
        total.update(batch[2].float())
        more = {"total": total, "own": Longest(set(batch[2].tolist())), "max": ddpfn.Max(batch[2])}
        return state.replace(extras=extras), metrics | more

    def composed(*more, **options):
        optimizer = adamw(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        start = ddpfn.TrainState.create(model, optimizer, scheduler).replace(extras=extras)
        data = ddpfn.with_sharded_sampler(numbered(16), 4, **options)
        return ddpfn.compose(step, ddpfn.with_state(start), data, *more)

    extras = {
        "counters": Counters(),
        3: (float("inf"), None, b"\xff", 1j, "=é\n", torch.bfloat16, {1}),
        "arrays": [
            np.arange(3),
            np.float32(2),
            torch.ones(2, dtype=torch.cfloat),
            torch.eye(2).to_sparse(),
        ],
        "queue": collections.deque([1], 2),
    }
    model = mlp()
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    whole = simulate(composed(), 2)
    simulate(composed(with_checkpoints(tmp_path, every=1), steps=2), 2)
    resumed = simulate(composed(with_checkpoints(tmp_path, every=1)), 2)
    assert_same_bits(resumed.state, whole.state)
    assert resumed.metrics == whole.metrics and whole.metrics["total"] == 120
    assert repr(resumed.state.extras) == repr(whole.state.extras)
    assert resumed.state.params["0.weight"].stride() == model[0].weight.stride()
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_same_bits(simulate(composed(with_checkpoints(tmp_path, every=1)), 1).state, whole.state)


def test_what_cannot_be_saved_is_named_at_the_first_step(tmp_path):
    start = ddpfn.with_state({"w": torch.ones(1), "odd": [range(3)]})
    data, saves = ddpfn.with_sharded_sampler(range(99), 1), with_checkpoints(tmp_path, every=50)
    with pytest.raises(TypeError, match=r"cannot save state\['odd'\]\[0\], a range") as caught:
        simulate(ddpfn.compose(lambda s, b: (s, {}), start, data, saves), 1)
    assert "in step 1." in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"model": mlp(nn.Linear(6, 6))}, "'2.bias', which the model lacks"),
        ({"model": mlp(dtype=torch.float32)}, "is torch.float64, not torch.float32"),
        ({"optimizer": adamw}, r"\['SGD'\], not \['AdamW'\]"),
        ({"dataset": rows(12)}, "dataset size is 11, not 12"),
        ({"size": 5}, "batch size is 4, not 5"),
        ({"seed": 1}, "seed is 0, not 1"),
        ({"shuffle": True}, "shuffle is False, not True"),
    ],
)
def test_another_runs_checkpoint_is_refused_with_the_difference(tmp_path, change, text):
    def go(**options):
        simulate(with_checkpoints(tmp_path, every=1)(training(**options)), 2)

    usual = {"model": mlp(), "dataset": rows(11), "size": 4}
    go(**usual, steps=2)
    with pytest.raises(ValueError, match=text):
        go(**usual | change)
    assert saved(tmp_path) == [1, 2]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize(
    "file", ["manifest.json", "state.json", "history.jsonl", "tensors-1.safetensors"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, harm, file):
    model, data, saves = mlp(), rows(19), with_checkpoints(tmp_path, every=1, keep=2)
    simulate(training(model, data, 4, saves, steps=3), 2)
    harm(tmp_path / "step-00000003" / file)
    with pytest.warns(UserWarning, match="step-00000003.* is damaged.*from .*step-00000002"):
        result = simulate(training(model, data, 4, saves), 3)
    assert_matches(result.state, plain(model, batches_of(data, 4)))
    for step in (4, 5):
        harm(tmp_path / f"step-0000000{step}" / file)
    with pytest.raises(ValueError, match="no checkpoint is sound"):
        simulate(training(model, data, 4, saves), 3)


def test_pruning_deletes_only_what_ddpfn_wrote(tmp_path):
    step = with_checkpoints(tmp_path, every=1, keep=1)
    simulate(training(model := mlp(), rows(19), 4, step, steps=1), 1)
    mine = ["notes.txt", "step-00000001/plot.png", "step-00000000/a", "step-7/state.json"]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    simulate(training(model, rows(19), 4, step), 1)
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert [path.parent.name for path in tmp_path.glob("*/manifest.json")] == ["step-00000005"]


def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path):
    def fill(state, moment):
        if moment.step == 3 and ddpfn.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

    model, data, saves = mlp(), rows(19), with_checkpoints(tmp_path, every=1, keep=1)
    with pytest.raises(OSError, match=r"could not save step 3.*intact"):
        run(training(model, data, 4, saves, ddpfn.with_hook(fill, every=1)), 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".ddpfn-lock", "step-00000002"]
    assert_matches(run(training(model, data, 4, saves), 2).state, plain(model, batches_of(data, 4)))


def test_a_second_run_on_the_folder_is_refused(tmp_path):
    def hold(state, moment):
        (tmp_path / "held").touch()
        wait_until((tmp_path / "free").exists)

    step = training(mlp(), rows(8), 4, with_checkpoints(tmp_path / "run", every=1))
    first = threading.Thread(target=run, args=(ddpfn.with_hook(hold)(step), 2))
    first.start()
    try:
        wait_until((tmp_path / "held").exists)
        with pytest.raises(RuntimeError, match="another run is using"):
            run(step, 2)
    finally:
        (tmp_path / "free").touch()
        first.join()
    assert saved(tmp_path / "run") == [1, 2]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_killed_at_thirty_random_moments(tmp_path):
    """Saves take most of this run's time, so most kills land in one."""
    model, data = mlp(nn.Dropout(), dtype=torch.float32), rows(23, torch.float32)
    step = training(model, data, 4, epochs=2, shuffle=True, optimizer=adamw)
    whole, draw, in_saves = run(step, 2), random.Random(0), 0

    def killer(at, victim, calls):
        def hook(state, moment):
            def count(frame, event, arg):
                if event == "c_call" and arg.__module__ in ("posix", "io") and not next(left, 0):
                    os.kill(os.getpid(), signal.SIGKILL)

            if moment.step == at and ddpfn.rank() == victim:
                left = iter(range(calls, 0, -1))
                sys.setprofile(count)

            if moment.step == at + 2 and ddpfn.rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)

        return ddpfn.with_hook(hook, every=1)

    for number in range(30):
        saving = with_checkpoints(folder := tmp_path / str(number), every=1, keep=1)(step)
        with pytest.raises(RuntimeError, match="SIGKILL"):
            run(
                killer(draw.randint(1, 9), int(draw.random() < 0.3), draw.randint(0, 70))(saving), 2
            )
        in_saves += (folder / ".ddpfn-draft").exists()
        resumed = run(saving, 2)
        assert_same_bits(resumed.state, whole.state)
        assert resumed.history == whole.history and saved(folder) == [12]
    assert in_saves >= 5


@pytest.mark.parametrize(
    "whom",
    [
        "caller",
        "all",
        pytest.param("all in validation", marks=pytest.mark.slow),
        pytest.param("all with own loaders", marks=pytest.mark.slow),
    ],
)
def test_sigterm_saves_and_exits(tmp_path, whom, capfd):
    program = """
        import pathlib, sys
        from support import *
        def waiting(model, batch):
            pathlib.Path(f"begun{ddpfn.rank()}").touch()
            wait_until(pathlib.Path("signalled").exists)
            return mse(model, batch)
        def own(shard):
            data = rows(999)
            yield from torch.utils.data.DataLoader(data, sampler=shard.sampler(data), num_workers=1)
        torch.manual_seed(0)
        data, more = ddpfn.with_sharded_sampler(rows(999), 2, num_workers=1), []
        if "validation" in sys.argv[1]:
            held_out = ddpfn.with_sharded_sampler(rows(40), 2, num_workers=1)
            more = [ddpfn.with_validation(held_out(ddpfn.eval_step(waiting)), every=2)]
        step = ddpfn.compose(
            ddpfn.train_step(mse if more else waiting),
            ddpfn.with_state(state_of(mlp())),
            ddpfn.with_batches(own) if "own" in sys.argv[1] else data,
            ddpfn.with_checkpoints("run", every=10**6),
            *more,
        )
        run(step, 2)
    """
    command = [sys.executable, script(tmp_path, program), whom]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as caller:
        try:
            wait_until(lambda: len(list(tmp_path.glob("begun*"))) == 2)
            others = psutil.Process(caller.pid).children(True) if whom != "caller" else []
            for process in [caller, *others]:
                process.terminate()
            (tmp_path / "signalled").touch()
            assert caller.wait(120) == 143
        finally:
            caller.kill()
    assert "will save and exit" in capfd.readouterr().err
    [count] = saved(tmp_path / "run")
    torch.manual_seed(0)
    expected = plain(mlp(), batches_of(rows(999), 2)[:count])
    close(ddpfn.load_weights(tmp_path / "run", mlp()).state_dict(), expected.state_dict())


def test_load_weights_picks_a_model_and_refuses_another(tmp_path):
    models = {"a": mlp(nn.BatchNorm1d(6)), "b": mlp()}
    start = ddpfn.with_state({key: state_of(model) for key, model in models.items()})
    data, saves = ddpfn.with_sharded_sampler([1], 1), with_checkpoints(tmp_path, every=1)
    simulate(ddpfn.compose(lambda s, b: (s, {}), start, data, saves), 2)
    loaded = ddpfn.load_weights(tmp_path / "step-00000001", mlp(nn.BatchNorm1d(6)), key="a")
    close(loaded.state_dict(), models["a"].state_dict(), 0)
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*key="):
        ddpfn.load_weights(tmp_path, mlp())
    with pytest.raises(ValueError, match="of another model"):
        ddpfn.load_weights(tmp_path, mlp(), key="a")


def fixture_run(folder, **options):
    """The run behind tests/fixtures/version-1, which is its step 4. It draws no random numbers."""
    model = mlp()
    for number, param in enumerate(model.parameters()):
        param.data = torch.arange(param.numel()).double().add(number).sin().view_as(param)
    x = torch.arange(66).double().cos().view(11, 6)
    data = TensorDataset(x[:, :4], x[:, 4:], torch.arange(11))
    more = with_checkpoints(folder, every=4), ddpfn.with_best_state("loss")
    step = training(model, data, 4, *more, loss=with_ids, optimizer=adamw, epochs=2, **options)
    return simulate(step, 2), plain(model, batches_of(data, 4, 2), optimizer=adamw)


def test_a_version_1_checkpoint_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/version-1", tmp_path / "run")
    assert saved(folder) == [4]
    ddpfn.load_weights(folder, mlp(), best=True)
    result, expected = fixture_run(folder)
    assert_matches(result.state, expected)
    assert [epoch["ids"] for epoch in result.epochs] == [list(range(11))] * 2
    assert [c.step for c in result.collectives if c.kind == "gradients"] == [5, 6]
    manifest = folder / "step-00000006/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 4}))
    with pytest.raises(RuntimeError, match="Upgrade ddpfn"):
        fixture_run(folder)


def third_fixture_run(folder, bug=False, shift=0):
    """With `bug`, it leaves tests/fixtures/version-3: step 6, whose hooks are owed."""

    def check(state, moment):
        if bug and moment.step == 6:
            raise Crash
        moment.log({"large": torch.arange(1200.0) + moment.step})

    model = mlp()
    for number, param in enumerate(model.parameters()):
        param.data = torch.arange(param.numel()).double().add(number).sin().view_as(param)
    x = torch.arange(shift, shift + 330).double().cos().view(11, 30)
    data = TensorDataset(x[:, :4], x[:, 4:6], torch.arange(11), x)
    more = with_checkpoints(folder, every=99), ddpfn.with_hook(check)
    step = training(model, data, 4, *more, loss=with_ids, optimizer=adamw, epochs=3)
    return simulate(step, 2), plain(model, batches_of(data, 4, 3), optimizer=adamw)


@pytest.mark.filterwarnings("error")
def test_a_version_3_checkpoint_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/version-3", tmp_path / "run")
    with pytest.raises(ValueError, match="sampled rows had another row"):
        third_fixture_run(folder, shift=1)
    result, expected = third_fixture_run(folder)
    assert_matches(result.state, expected)
    assert [epoch["ids"] for epoch in result.epochs] == [list(range(11))] * 3
    assert [epoch["large"][0] for epoch in result.epochs] == [3, 6, 9]


def teacher_fixture_run(folder, epochs, scale=1):
    """With one epoch, it leaves tests/fixtures/version-3-captured."""

    def loss(model, batch):
        return scale * mse(model, batch) + (model(batch[0]) - teacher(batch[0]).detach()).mean()

    def follow(state, moment):
        for name, param in teacher.named_parameters():
            param.data.lerp_(state.params[name], 0.5)

    model, teacher = mlp(), mlp()
    for number, param in enumerate([*model.parameters(), *teacher.parameters()]):
        param.data = torch.arange(param.numel()).double().add(number).sin().view_as(param)
    x = torch.arange(66).double().cos().view(11, 6)
    more = with_checkpoints(folder, every=99), ddpfn.with_hook(follow, every=1)
    step = training(model, TensorDataset(x[:, :4], x[:, 4:]), 4, *more, loss=loss, epochs=epochs)
    return simulate(step, 2).state.params, teacher.state_dict()


@pytest.mark.filterwarnings("error")
def test_a_version_3_checkpoint_still_has_its_teacher_and_knows_its_loss(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/version-3-captured", tmp_path / "run")
    with pytest.raises(ValueError, match="loss"):
        teacher_fixture_run(folder, 1, scale=2)
    close(teacher_fixture_run(folder, 2), teacher_fixture_run(tmp_path / "unbroken", 2))


def test_a_state_that_was_created_during_the_run_is_refused_with_the_way_out(tmp_path):
    start, data = ddpfn.with_state(state_of(mlp())), ddpfn.with_sharded_sampler(rows(4), 2)
    saves = ddpfn.with_checkpoints(tmp_path, every=1)
    with pytest.raises(TypeError, match=r"made during the run.*resume from the same folder"):
        simulate(ddpfn.compose(lambda s, b: (state_of(mlp()), {}), start, data, saves), 1)
