"""No use of checkpoints loses or swaps weights without a word."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from support import (
    ROOT,
    adamw,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
)
from torch import nn
from torch.distributed.fsdp import fully_shard

import ddpfn
from ddpfn import with_checkpoints
from ddpfn.checkpoint.codec import Codec
from ddpfn.testing import simulate

DATA = rows(19)


def go(folder, *more, model=None, runner=simulate, keep=1, **options):
    saves = with_checkpoints(folder, every=1, keep=keep)
    return runner(training(model or mlp(), DATA, 4, saves, *more, **options), 2)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".ddpfn-lock")


@pytest.mark.parametrize("sharded", [False, True])
def test_dicts_in_another_order_on_each_rank(tmp_path, sharded):
    def step(state, batch):
        state, values = ddpfn.train_step(mse)(state, batch)
        pairs = [("a", state.params["0.bias"] * 0 + 1), ("b", state.params["0.bias"] * 0 + 2)]
        return state.replace(extras=dict(pairs[:: -1 if ddpfn.rank() else 1])), values

    parts = [ddpfn.with_state(state_of(mlp())), ddpfn.with_sharded_sampler(DATA, 10)]
    parts += [with_checkpoints(tmp_path, every=1), *[ddpfn.wrap_with(fully_shard)] * sharded]
    for _ in range(2):  # The second reads the checkpoint.
        extras = run(ddpfn.compose(step, *parts), 2).state.extras
        assert {key: value.tolist() for key, value in extras.items()} == {
            "a": [1] * 6,
            "b": [2] * 6,
        }


def two_models():
    """They have the same names and shapes, and compute different things."""
    torch.manual_seed(1)
    return {"relu": mlp(nn.ReLU()), "sigmoid": mlp(nn.Sigmoid())}


def train_both(folder, models, **options):
    def step(state, batch):
        return {key: ddpfn.train_step(mse)(state[key], batch)[0] for key in sorted(state)}, {}

    start = ddpfn.with_state({key: state_of(model) for key, model in models.items()})
    data = ddpfn.with_sharded_sampler(DATA, 4, **options)
    return simulate(ddpfn.compose(step, start, data, with_checkpoints(folder, every=9)), 2)


@pytest.mark.parametrize("saved_by", ["this release", "the first release"])
@pytest.mark.parametrize("order", [1, -1])
def test_models_that_a_resume_lists_in_another_order(tmp_path, saved_by, order):
    models = two_models()
    if saved_by == "this release":
        train_both(tmp_path, models, steps=2)
    else:
        shutil.copytree(ROOT / "tests/fixtures/version-1-two-models", tmp_path, dirs_exist_ok=True)
    state = train_both(tmp_path, dict(list(models.items())[::order])).state
    for key, model in models.items():
        assert_matches(state[key], plain(model, batches_of(DATA, 4)))


def test_optimizer_groups_in_another_order_are_refused(tmp_path):
    def grouped(order):
        def make(params):
            params = list(params)
            groups = [{"params": params[:2], "lr": 0.1}, {"params": params[2:], "lr": 0.01}]
            return torch.optim.SGD(groups[::order])

        return make

    go(tmp_path, optimizer=grouped(1), steps=2)
    with pytest.raises(ValueError, match=r"'2\.weight' in group 1, not in group 0"):
        go(tmp_path, optimizer=grouped(-1))


def test_a_step_that_loses_its_state_saves_nothing(tmp_path):
    def swapping(step):
        def swapped(state, batch):
            state, values = step(state, batch)
            return (state if state.step < 3 else {"done": True}), values

        return swapped

    with pytest.raises(TypeError, match="state was a TrainState and is now gone"):
        go(tmp_path, swapping)
    assert names(tmp_path) == ["step-00000002"]


def test_weights_that_turn_to_nan_do_not_prune_the_last_good_ones(tmp_path):
    def poison(state, moment):
        return state.replace(params={name: p * torch.nan for name, p in state.params.items()})

    with pytest.warns(UserWarning, match="step 3 hold NaN.*step-00000002"):
        go(tmp_path, ddpfn.with_hook(poison, every=3))
    assert names(tmp_path) == ["step-00000002", "step-00000005"]


def poisoned(factor=torch.nan, at=11):
    def poison(state, moment):
        if moment.step == at:
            return state.replace(params={name: p * factor for name, p in state.params.items()})

    return ddpfn.with_hook(poison, every=1)


@pytest.mark.parametrize(("at", "factor"), [(11, torch.nan), (15, torch.inf)])
def test_a_restart_after_nan_keeps_the_last_finite_checkpoint_and_logs_again(at, factor, tmp_path):
    def until(steps, *more):
        parts = with_checkpoints(tmp_path, every=5), ddpfn.with_logging(log.append)
        return simulate(training(model, DATA, 4, *parts, *more, steps=steps), 2)

    model, log = mlp(), []
    for steps in (30, 60):
        with pytest.warns(UserWarning, match="so step-00000010 is not pruned"):
            until(steps, poisoned(factor, at))
    later = sorted(tmp_path.glob("step-*"))[1:]
    assert [path.name[-2:] for path in later] == ["50", "55", "60"]
    for path in later:
        shutil.rmtree(path)
    log.clear()
    assert_matches(until(20).state, plain(model, batches_of(DATA, 4, 4), losses=(losses := [])))
    close([(row["step"], row["loss"]) for row in log], list(enumerate(losses, 1))[10:])


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks(number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    for steps in (2, 5):
        with pytest.warns(UserWarning, match="cannot be locked") as warned:
            result = go(tmp_path, model=(model := two_models()["relu"]), steps=steps)
        assert len(warned) == 1
    assert_matches(result.state, plain(model, batches_of(DATA, 4)))


def without_a_file(manifest, deleted):
    listing = json.loads(manifest.read_text())
    del listing["files"]["tensors-1.safetensors"]
    manifest.write_text(json.dumps(listing))
    if deleted:
        manifest.with_name("tensors-1.safetensors").unlink()


@pytest.mark.parametrize(
    ("harm", "text"),
    [
        (lambda path: path.write_text("[" * 10**6), "while decoding a JSON array"),
        (lambda path: os.truncate(path, 4 << 30), "the limit is 16,777,216"),
        (lambda path: without_a_file(path, deleted=False), "omits tensors-1"),
        (lambda path: without_a_file(path, deleted=True), "omits tensors-1"),
        (lambda path: (path.unlink(), path.mkdir()), "it is missing"),
    ],
    ids=["nested", "huge", "a file omitted", "a file omitted and gone", "a folder"],
)
def test_an_odd_manifest_is_damage_like_any_other(harm, text, tmp_path):
    go(tmp_path, model=(model := mlp()), keep=2, steps=3)
    harm(tmp_path / "step-00000003/manifest.json")
    with pytest.warns(UserWarning, match=f"manifest.json is damaged: .*{text}"):
        loaded = ddpfn.load_weights(tmp_path, mlp())
    close(loaded.state_dict(), plain(model, batches_of(DATA, 4)[:2]).state_dict())
    with pytest.warns(UserWarning, match=f"{text}.*Resuming from .*step-00000002"):
        assert_matches(go(tmp_path, model=model).state, plain(model, batches_of(DATA, 4)))


def gathering(folder, epochs, as_list=False):
    def predict(state, batch):
        values = torch.arange(2000.0) + state
        return state, {"rows": ddpfn.Gather(values.tolist() if as_list else values)}

    validation = ddpfn.with_validation(ddpfn.with_sharded_sampler([0], 1)(predict))
    parts = ddpfn.with_state(0), validation, with_checkpoints(folder, every="epoch", keep=2)
    data = ddpfn.with_sharded_sampler([0], 1, epochs=epochs)
    return simulate(ddpfn.compose(lambda state, batch: (state + 1, {}), data, *parts), 1)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_save_does_not_grow_with_the_arrays_of_past_epochs(as_list, tmp_path):
    def size(pattern):
        return sum(path.stat().st_size for path in tmp_path.glob(pattern))

    gathering(tmp_path, 20, as_list)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("epochs/*")}
    epochs = gathering(tmp_path, 30, as_list).epochs
    close(
        [torch.as_tensor(e["val_rows"]) for e in epochs],
        [torch.arange(2000.0) + n for n in range(1, 31)],
        0,
    )
    assert size("step-00000030/*") < 8000 and len(written) == 20  # One epoch's rows take 8000.
    assert all(path.stat().st_mtime_ns == then for path, then in written.items())


def test_a_damaged_array_of_a_past_epoch_costs_only_itself(tmp_path):
    gathering(tmp_path, 3)
    next(tmp_path.glob("epochs/*")).write_bytes(b"torn")
    with pytest.warns(UserWarning, match="is damaged or missing, so the result lacks 1 of"):
        result = gathering(tmp_path, 5)
    assert result.state == 5 and sum("val_rows" in epoch for epoch in result.epochs) == 4


class Complex(nn.Module):
    def __init__(self, odd):
        super().__init__()
        self.first = nn.Linear(4, 3, dtype=torch.complex128)
        self.gain = nn.Parameter(torch.ones(odd, dtype=torch.float64))
        self.last = nn.Linear(3, 2, dtype=torch.complex128)

    def forward(self, x):
        return self.last(self.first(x.to(torch.complex128)) * self.gain.mean()).abs()


@pytest.mark.parametrize("world", [1, 2])
def test_complex128_round_a_float64_tensor_of_odd_length(tmp_path, world):
    model, saves = Complex(3), with_checkpoints(tmp_path, every=1)
    run(training(model, DATA, 4, saves, steps=2, optimizer=adamw), world)
    result = run(training(model, DATA, 4, saves, optimizer=adamw), world)
    assert_matches(result.state, plain(model, batches_of(DATA, 4), optimizer=adamw))
    assert_matches(result.state, ddpfn.load_weights(tmp_path, Complex(3)), 0)


@pytest.mark.parametrize("pattern", ["step-*", "step-*/*"], ids=["its folder", "its files"])
def test_a_write_protected_checkpoint_is_left_alone(tmp_path, pattern):
    go(tmp_path, model=(model := mlp()), steps=1)
    for path in tmp_path.glob(pattern):
        path.chmod(0o555)
    go(tmp_path, model=model)
    assert names(tmp_path) == ["step-00000001", "step-00000005"]
    ddpfn.load_weights(tmp_path / "step-00000001", mlp())


def test_a_read_only_folder_is_an_error_before_the_first_step(short_folder):
    def as_a_user():
        if os.geteuid() == 0:  # Nothing is read-only for root.
            sys.addaudithook(lambda event, args: event == "fcntl.flock" and os.seteuid(65534))
        return start

    def step(state, batch):
        raise AssertionError("a step ran")

    start = state_of(mlp())
    (short_folder / ".ddpfn-lock").touch()
    short_folder.chmod(0o555)
    parts = ddpfn.with_state(as_a_user), ddpfn.with_sharded_sampler(DATA, 4)
    with pytest.raises(PermissionError, match=r"with_checkpoints: cannot save in"):
        run(ddpfn.compose(step, *parts, with_checkpoints(short_folder, every=3)), 1)


def test_the_lock_outlasts_a_copy_of_the_folder(tmp_path):
    intruder = (
        "import pathlib, sys; from ddpfn.checkpoint import folder; folder._PATIENCE = 0\n"
        "with folder.locked(pathlib.Path(sys.argv[1])): pass"
    )

    def back_up(state, moment):
        if ddpfn.rank() == 0:
            shutil.copytree(tmp_path / "run", tmp_path / "copy")
            command = [sys.executable, "-c", intruder, tmp_path / "run"]
            said.append(subprocess.run(command, capture_output=True, text=True).stderr)

    said = []
    go(tmp_path / "run", ddpfn.with_hook(back_up, every=3))
    assert "another run is using" in said[0]


def test_an_emptied_checkpoint_is_told(tmp_path):
    def empty(step):
        for file in (tmp_path / f"step-{step:08}").iterdir():
            file.unlink()

    go(tmp_path, model=(model := mlp()), keep=2, steps=3)
    empty(3)
    with pytest.warns(UserWarning, match="step-00000003.* is damaged"):
        ddpfn.load_weights(tmp_path, mlp())
    with pytest.warns(UserWarning, match="step-00000003.* is damaged.*from .*step-00000002"):
        assert_matches(go(tmp_path, model=model).state, plain(model, batches_of(DATA, 4)))
    empty(5)
    with pytest.raises(ValueError, match="no checkpoint is sound"):
        go(tmp_path, model=model)


@pytest.mark.filterwarnings("error")
def test_weights_load_while_a_run_prunes_them(tmp_path):
    go(tmp_path, model=(model := mlp()), steps=1)
    options = {"model": model, "runner": run, "steps": 150}
    (live := threading.Thread(target=go, args=[tmp_path], kwargs=options)).start()
    seen = set()
    while live.is_alive():
        seen.add(ddpfn.load_weights(tmp_path, model)[0].bias.sum().item())
    assert len(seen) > 1


def test_a_save_encodes_only_what_is_new(tmp_path, monkeypatch):
    def step(state, batch):
        return state, {"pairs": ddpfn.Gather([("row", n) for n in batch.tolist()])}

    def counted(self, *args, **kwargs):
        work[-1] += 1
        return encode(self, *args, **kwargs)

    work, encode = [0], Codec.encode
    monkeypatch.setattr(Codec, "encode", counted)
    parts = ddpfn.with_hook(lambda *_: work.append(0)), with_checkpoints(tmp_path, every="epoch")
    data = ddpfn.with_sharded_sampler(range(100), 100, epochs=10)
    first = simulate(ddpfn.compose(step, data, *parts), 1)
    assert work[-1] == work[2]
    assert simulate(ddpfn.compose(step, data, *parts), 1).epochs == first.epochs


def stored(name):
    return torch.load(ROOT / "tests/fixtures" / name, weights_only=False)


def with_a_falling_rate(batches):
    model = two_models()["relu"]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := adamw(model.parameters()), 1, 0.5)
    for batch in batches:
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        scheduler.step()
    return model


def assert_trains_on(state):
    parts = ddpfn.with_state(state), ddpfn.with_sharded_sampler(DATA, 4)
    result = run(ddpfn.compose(ddpfn.train_step(mse), *parts), 2)
    batches = batches_of(DATA, 4)
    assert_matches(result.state, with_a_falling_rate(batches[: state.step] + batches))


@pytest.mark.parametrize("name", ["train-state.pt", "stored-at-6a5c0c2/train-state.pt"])
def test_a_train_state_that_a_release_stored_with_torch_save(name):
    assert_trains_on(state := stored(name))
    assert state.step == 2 and state.extras["note"] == "kept"
    close(state.extras["loss"].compute(), 1.5)
    close(state.to_module().state_dict(), state.params, 0)


def test_metrics_in_a_stored_state():
    extras = stored("stored-at-6a5c0c2/train-state.pt").extras
    assert extras["rows"].compute().tolist() == [0, 1, 2]
    assert [metric.compute() for metric in extras["others"]] == [2, 2, 0]


@pytest.mark.parametrize("name", ["result.pt", "simulation.pt"])
def test_a_result_that_a_release_stored_with_torch_save(name):
    result = stored(f"stored-at-6a5c0c2/{name}")
    assert isinstance(result, ddpfn.Result) and (len(result.history), len(result.epochs)) == (5, 1)
    close(result.metrics["targets"], DATA.tensors[1], 0)
    assert_matches(result.best_state, with_a_falling_rate(batches_of(DATA, 4)))
    assert_trains_on(result.state)
    if name == "simulation.pt":
        assert [c.step for c in result.collectives if c.kind == "gradients"] == [1, 2, 3, 4, 5]
