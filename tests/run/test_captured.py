"""What a run changes outside its state is kept with it, is harmless, or stops the run."""

import copy
import functools
import io
import types

import pytest
import torch
import tqdm
from support import (
    F64,
    Crash,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    report,
    rows,
    run,
    sgd,
    state_of,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, WeightedRandomSampler

import ddpfn
from ddpfn import SplitError, with_checkpoints, with_hook, with_no_sync
from ddpfn.testing import assert_equivalent, simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
DATA = rows(19)
RUNNERS = {
    "launched": run,
    "simulated": simulate,
    "virtual": lambda step, world: run(ddpfn.with_virtual_ranks(4)(step), world),
}
every_runner = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)


class Average:
    """As diffusers' EMAModel: no module, and it counts its steps."""

    def __init__(self, params):
        self.shadow, self.steps = [param.detach().clone() for param in params], 0

    def step(self, params):
        self.steps += 1
        for shadow, param in zip(self.shadow, params, strict=True):
            shadow.lerp_(param.detach(), 1 / (1 + self.steps))

    def state_dict(self):
        return {"shadow": self.shadow, "steps": self.steps}

    def load_state_dict(self, state):
        self.shadow, self.steps = copy.deepcopy(state["shadow"]), state["steps"]


def distilling(model, *more, fails_at=None, **options):
    teacher, average = copy.deepcopy(model).requires_grad_(False), Average(model.parameters())

    def loss(model, batch):
        return mse(model, batch) + F.mse_loss(model(batch[0]), teacher(batch[0]))

    def follow(params):
        average.step(params)
        for own, param in zip(teacher.parameters(), params, strict=True):
            own.data.lerp_(param.detach(), 0.3)

    def hook(state, moment):
        follow(list(state.params.values()))
        if moment.step == fails_at:
            raise Crash

    step = training(model, DATA, 4, with_hook(hook, every=1), *more, loss=loss, **options)
    return types.SimpleNamespace(step=step, loss=loss, follow=follow, teacher=teacher, ema=average)


def assert_as_in_one_process(model, got, result):
    wanted, student = distilling(model), copy.deepcopy(model)
    optimizer = sgd(student.parameters())
    for batch in batches_of(DATA, 4, 2):
        optimizer.zero_grad()
        wanted.loss(student, batch).backward()
        optimizer.step()
        wanted.follow(list(student.parameters()))
    assert_matches(result.state, student)
    close(got.teacher.state_dict(), wanted.teacher.state_dict())
    close(got.ema.state_dict(), wanted.ema.state_dict())


@every_runner
def test_a_teacher_and_an_average_are_saved_resumed_and_handed_back(runner, tmp_path):
    model, saves = mlp(), with_checkpoints(tmp_path, every=3)
    with pytest.raises(Crash):
        runner(distilling(model, saves, epochs=2, fails_at=4).step, 2)
    for world in (3, 2):  # The second finds the run finished.
        got = distilling(model, saves, epochs=2)
        assert_as_in_one_process(model, got, runner(got.step, world))


def test_a_frozen_teacher_is_in_no_checkpoint(tmp_path):
    def loss(model, batch):
        return mse(model, batch) * teacher(batch[0]).square().mean().detach().sign()

    teacher = nn.Linear(4, 20_000).double()
    run(training(mlp(), DATA, 4, with_checkpoints(tmp_path, every=2), loss=loss), 1)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 100_000


def test_a_teacher_that_differs_between_ranks_stops_the_run():
    def hook(state, moment):
        teacher[0].bias.data += ddpfn.rank()

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    teacher = mlp().requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"teacher \(Sequential\), and on rank 1"):
        run(training(mlp(), DATA, 4, with_hook(hook, every=1), loss=loss), 2)


@every_runner
def test_what_only_a_hook_has_may_be_left_to_rank_0(runner):
    def hook(state, moment):
        if ddpfn.rank() == 0:
            average.step(list(state.params.values()))

    average = Average((model := mlp()).parameters())
    runner(training(model, DATA, 4, with_hook(hook, every=1)), 2)
    assert average.steps == 5


class Centred(nn.Module):
    """As DINO's loss."""

    def __init__(self, total):
        super().__init__()
        self.total = total
        self.register_buffer("centre", torch.zeros(2, dtype=F64))

    def forward(self, model, batch):
        loss = F.mse_loss(model(batch[0]), batch[1] - self.centre)
        mean = self.total(batch[1].sum(0)) / self.total(len(batch[1]))
        self.centre = self.centre.lerp(mean, 0.4)
        return loss


@every_runner
@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("total", [ddpfn.all_sum, lambda value: value], ids=["all_sum", "plain"])
def test_a_loss_modules_buffer(total, micro, runner, tmp_path):
    model, wanted, data = mlp(), Centred(total), rows(18)
    expected = plain(model, batches_of(data, 8, 2), wanted)
    for world, steps in [(3, 2), (3, 6)]:
        more = with_no_sync(micro), with_checkpoints(tmp_path, every=9)
        result = runner(
            training(model, data, 8, *more, loss=(got := Centred(total)), steps=steps), world
        )
    assert_matches(result.state, expected)
    close(got.centre, wanted.centre)


@pytest.mark.parametrize("micro", [1, 2])
def test_a_teacher_that_the_loss_moves(micro):
    def making():
        def loss(model, batch):
            for own, param in zip(teacher.parameters(), model.parameters(), strict=True):
                own.data = 0.7 * own.data + 0.3 * param.data
            return F.mse_loss(model(batch[0]), teacher(batch[0]) + batch[1])

        teacher = copy.deepcopy(first)
        return loss

    model, first, data = mlp(), mlp().requires_grad_(False), rows(18)
    state = run(training(model, data, 8, with_no_sync(micro), loss=making()), 3).state
    assert_matches(state, plain(model, batches_of(data, 8), making()))


@pytest.mark.parametrize("processes", [False, True])
def test_assert_equivalent_hands_nothing_back(processes):
    loss = Centred(ddpfn.all_sum)
    assert_equivalent(training(mlp(), DATA, 8, loss=loss), (2,), processes=processes)
    assert not loss.centre.any()


class WarmingUp:
    def __init__(self, by=lambda batch: 1):
        self.calls, self.by, self.log = 0, by, []

    def __call__(self, model, batch):
        self.calls += self.by(batch)
        self.log.append(len(batch[0]))
        return mse(model, batch) * min(1, self.calls / 50)


def test_a_loss_that_counts_its_calls_is_exact_where_nothing_meets_that():
    model, data = mlp(), rows(24)
    expected = plain(model, batches_of(data, 4), WarmingUp())
    assert_matches(run(training(model, data, 4, loss=WarmingUp()), 2).state, expected)


@pytest.mark.parametrize(
    ("world", "more", "by", "text"),
    [
        (1, lambda folder: [with_no_sync(2)], lambda batch: 1, "Each slice"),
        (1, lambda folder: [with_checkpoints(folder, every=3)], lambda batch: 1, "A resume"),
        (1, lambda folder: [ddpfn.with_virtual_ranks(2)], lambda batch: 1, "Each slice"),
        (4, lambda folder: [], lambda batch: 1, "A rank without rows"),
        (2, lambda folder: [], lambda batch: len(batch[0]), "its own rows"),
    ],
)
def test_and_stops_where_a_slice_or_a_resume_would(world, more, by, text, tmp_path):
    step = training(mlp(), DATA, 8, *more(tmp_path), loss=WarmingUp(by))
    with pytest.raises(SplitError, match=rf"changed WarmingUp\.calls, which.*{text}.*with_audit"):
        run(step, world)
    assert run(ddpfn.with_audit(False)(step), world).state.step == 3


def test_a_value_that_a_hook_sets_is_exact_until_there_are_checkpoints(tmp_path):
    def loss(model, batch):
        return mse(model, batch) * config["weight"]

    def hook(state, moment):
        config["weight"] = 0.5 if moment.step >= 7 else 1

    model, config, weights = mlp(), {"weight": 1}, iter([1] * 7 + [0.5] * 3)
    expected = plain(model, batches_of(DATA, 4, 2), lambda *given: mse(*given) * next(weights))
    step = training(model, DATA, 4, with_no_sync(2), with_hook(hook, every=1), loss=loss, epochs=2)
    assert_matches(run(step, 2).state, expected)
    with pytest.raises(SplitError, match=r"config\['weight'\].*A resume") as caught:
        run(with_checkpoints(tmp_path, every=99)(step), 2)
    assert caught.value.result.state.step == 7


def test_a_counter_that_decides_what_a_step_does_after_its_first_update(tmp_path):
    def step(state, batch):
        nonlocal calls
        calls += 1
        state, metrics = ddpfn.train_step(mse)(state, batch)
        return ddpfn.train_step(mse)(state, batch) if calls % 2 == 0 else (state, metrics)

    calls, parts = 0, (ddpfn.with_state(state_of(mlp())), ddpfn.with_sharded_sampler(DATA, 4))
    assert run(ddpfn.compose(step, *parts), 2).state.step == 7
    with pytest.raises(SplitError, match="changed calls,"):
        run(ddpfn.compose(step, *parts, with_checkpoints(tmp_path, every=2)), 2)


@functools.lru_cache
def ones(count):
    return torch.ones(count, 1)


@pytest.mark.filterwarnings("error::UserWarning:ddpfn")
@every_runner
def test_a_list_a_cache_a_profiler_and_a_progress_bar_are_harmless(runner, tmp_path):
    def loss(model, batch):
        if "bar" not in tools:
            tools.update(bar=tqdm.tqdm(file=io.StringIO()), profiler=torch.profiler.profile())
        tools["bar"].update()
        scale = cache.setdefault(len(batch[0]), ones(len(batch[0])))
        with torch.profiler.record_function("loss"):
            value = F.mse_loss(model(batch[0]) * scale, batch[1])
        seen.append(value.item())
        stats.calls, stats.last = stats.calls + 1, value.detach()
        return value

    seen, cache, tools, stats = [], {}, {}, types.SimpleNamespace(calls=0)
    model, more = mlp(), (with_no_sync(2), with_checkpoints(tmp_path, every=2))
    result = runner(training(model, DATA, 8, *more, loss=loss, epochs=8), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 8, 8)))


class Curriculum(Dataset):
    scale = 1

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index * self.scale


def reading(*more, every="epoch", **options):
    def harder(state, moment):
        data.scale += 1

    def step(state, batch):
        return state, {"rows": ddpfn.Gather(batch)}

    data = Curriculum()
    feed = ddpfn.with_sharded_sampler(data, 2, epochs=2, **options)
    return run(ddpfn.compose(step, feed, with_hook(harder, every=every), *more), 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hook_may_set_an_attribute_of_the_dataset_between_epochs(workers):
    assert reading(num_workers=workers).metrics["rows"].tolist() == list(range(0, 16, 2))


@pytest.mark.parametrize("how", ["a resume", "persistent workers", "inside an epoch"])
def test_unless_that_would_be_lost(how, tmp_path):
    with pytest.raises(SplitError, match=r"changed data\.scale,"):
        if how == "a resume":
            reading(with_checkpoints(tmp_path, every=9))
        elif how == "persistent workers":
            reading(num_workers=1, persistent_workers=True)
        else:
            reading(every=1)


def test_a_samplers_new_weights_stop_a_run_that_could_not_resume_them(tmp_path):
    def hook(state, moment):
        sampler.weights = sampler.weights.flip(0)

    sampler, saves = WeightedRandomSampler(range(19), 8), with_checkpoints(tmp_path, every=9)
    with pytest.raises(SplitError, match=r"sampler\.weights.*A resume"):
        run(training(mlp(), DATA, 4, with_hook(hook), saves, sampler=sampler, epochs=2), 2)


SLIPS = {
    "requires_grad on state.params": lambda state, *_: state.params["0.weight"].requires_grad_(),
    "requires_grad of '0.weight'": lambda _, model, __: model.requires_grad_(True),
    "1.p of": lambda _, model, __: setattr(model[1], "p", 0.5),
    "training of": lambda _, model, __: model.eval(),
    "flag of": lambda _, model, __: setattr(model, "flag", True),
    "scale of": lambda _, model, __: model.scale.fill_(2),
    "3.bias of": lambda _, model, __: model[3].bias.data.zero_(),
    "'lr' in group 0": lambda *given: given[2].param_groups[0].update(lr=0.5),
}


@pytest.mark.parametrize("runner", [run, simulate], ids=["launched", "simulated"])
@pytest.mark.parametrize("what", SLIPS)
def test_a_hook_that_changes_what_the_run_does_not_use_stops_it(runner, what):
    model, slip = mlp(nn.Dropout(0.0)), SLIPS[what]
    model[0].requires_grad_(False)
    model.flag = False
    model.register_buffer("scale", torch.ones(()))
    optimizer = sgd(model.parameters())

    def hook(state, moment):
        slip(state, model, optimizer)

    start = ddpfn.with_state(ddpfn.TrainState.create(model, optimizer))
    parts = start, ddpfn.with_sharded_sampler(DATA, 4), with_hook(hook, every=1)
    with pytest.raises(RuntimeError, match=f"A hook .*{what}.* no effect") as caught:
        runner(ddpfn.compose(ddpfn.train_step(mse), *parts), 2)
    assert "in step 1" in report(caught.value)


def test_a_hook_may_copy_the_states_weights_into_the_model_by_hand():
    def hook(state, moment):
        for name, param in model.eval().named_parameters():
            param.data.copy_(state.params[name])
        moment.log({"error": mse(model, DATA[:]).item()})

    model = mlp()
    expected = plain(model, batches_of(DATA, 4))
    result = run(training(model, DATA, 4, with_hook(hook, every=1)), 2)
    close(result.metrics["error"], mse(expected, DATA[:]).item())


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.alpha


def job(folder, *more, alpha=1, loss=mse, **options):
    model = nn.Sequential(Scaled(4, 2), nn.Dropout(0.1))
    model[0].alpha, saves = alpha, with_checkpoints(folder, every=2)
    return training(model, rows(19, torch.float32), 4, saves, *more, loss=loss, **options)


@pytest.mark.parametrize(
    "change",
    [{"alpha": 1.1}, {"loss": lambda m, b: F.l1_loss(m(b[0]), b[1])}],
    ids=["model", "loss"],
)
def test_a_checkpoint_knows_its_loss_and_its_models_settings(change, tmp_path):
    run(job(tmp_path), 2)
    with pytest.raises(ValueError, match=r"from another run.*its loss was .*, and is now"):
        run(job(tmp_path, **change), 2)
    with pytest.warns(UserWarning, match=r"goes on from .*its loss was"):
        assert run(job(tmp_path, epochs=2, **change), 2).state.step == 10
    assert run(job(tmp_path, epochs=2, **change), 3).state.step == 10


@pytest.mark.filterwarnings("error::UserWarning:ddpfn")
def test_another_precision_split_or_wording_is_the_same_loss(tmp_path):
    def reworded(model, batch):
        return (model(batch[0]) - batch[1]).square().mean(), {"rows": len(batch[0])}

    run(job(tmp_path), 2)
    for more in ([], [ddpfn.with_autocast()], [with_no_sync(2)]):
        assert run(job(tmp_path, *more, loss=reworded), 3).state.step == 5


class Counting(nn.Module):
    """As ema_pytorch's, it holds the online model, and it has state that is no tensor."""

    def __init__(self, online):
        super().__init__()
        self.online, self.average, self.count = online, copy.deepcopy(online), 0

    def update(self):
        self.count += 1
        for own, param in zip(self.average.parameters(), self.online.parameters(), strict=True):
            own.data.lerp_(param.data, 1 / (1 + self.count))

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


class Trainer:
    def __init__(self, **parts):
        vars(self).update(parts)

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])

    def loss(self, model, batch):
        return mse(model, batch) * self.alpha

    def export(self, state, moment):
        if ddpfn.rank() == 0:
            self.model.load_state_dict(state.params)
            self.callbacks[0]["ema"].step(list(state.params.values()))

    def decay(self, state, moment):
        self.alpha *= 0.9


def holding_the_model(model):
    def hook(state, moment):
        model.load_state_dict(state.params)
        ema.update()

    ema = Counting(model)
    return hook, lambda: [*ema.average.parameters(), ema.count]


def through_views(model):
    def hook(state, moment):
        for name, view in views.items():
            view.lerp_(state.params[name], 0.3)
        moment.log({"error": mse(ema, DATA[:]).item()})

    views = (ema := copy.deepcopy(model)).state_dict()
    return hook, lambda: list(ema.parameters())


def bare_parameters(model):
    def hook(state, moment):
        for own, param in zip(params, state.params.values(), strict=True):
            own.data.lerp_(param, 0.3)

    params = list(copy.deepcopy(model).parameters())
    return hook, lambda: params


def deep_in_a_trainer(model):
    ema = Average(model.parameters())
    return Trainer(model=model, callbacks=[{"ema": ema}]).export, lambda: ema.state_dict()


@every_runner
@pytest.mark.parametrize(
    "make", [holding_the_model, through_views, bare_parameters, deep_in_a_trainer]
)
def test_averages_as_people_keep_them(make, runner, tmp_path):
    first = mlp()
    hook, wanted = make(copy.deepcopy(first))
    for steps in range(1, 8):
        params = plain(first, batches_of(DATA, 4, 2)[:steps]).state_dict()
        hook(types.SimpleNamespace(params=params), types.SimpleNamespace(log=len))
    for steps in (3, 7):
        hook, got = make(model := copy.deepcopy(first))
        more = with_hook(hook, every=1), with_checkpoints(tmp_path, every=9)
        runner(training(model, DATA, 4, *more, steps=steps), 2)
    close(got(), wanted())


def test_a_trainer_whose_loss_uses_only_what_its_state_dict_lacks(tmp_path):
    model, saves = mlp(), with_checkpoints(tmp_path, every=9)
    trainer = Trainer(model=model, alpha=1, callbacks=[{"ema": Average(model.parameters())}])
    expected = plain(model, batches_of(DATA, 4))
    step = training(model, DATA, 4, with_hook(trainer.export, every=1), loss=trainer.loss)
    assert_matches(run(step, 2).state, expected)
    step = training(model, DATA, 4, with_hook(trainer.decay, every=1), saves, loss=trainer.loss)
    with pytest.raises(SplitError, match=r"changed \w+\.alpha,"):
        run(step, 2)


def test_the_hooks_that_close_a_run_move_an_average_once(tmp_path):
    def go(steps):
        def hook(state, moment):
            ema.step(list(state.params.values()))

        ema, best = Average(model.parameters()), ddpfn.with_best_state("loss")
        run(
            training(
                model,
                DATA,
                4,
                with_hook(hook),
                best,
                with_checkpoints(tmp_path, every=9),
                steps=steps,
            ),
            2,
        )
        return ema.steps

    model = mlp()
    assert [go(7), go(7), go(12)] == [2, 2, 3]


def test_an_error_after_a_large_average_has_moved_keeps_the_step(tmp_path):
    def go(fails_at):
        def hook(state, moment):
            ema.weight.data += 1
            if moment.step == fails_at:
                raise Crash

        ema = nn.Linear(1000, 1000, bias=False)
        nn.init.zeros_(ema.weight)
        run(
            training(model, DATA, 4, with_hook(hook, every=1), with_checkpoints(tmp_path, every=9)),
            2,
        )
        return ema.weight.unique().tolist()

    model = mlp()
    with pytest.raises(Crash) as caught:
        go(4)
    assert caught.value.result.state.step == 4 and go(None) == [5]


def test_a_resume_does_not_guess_between_averages_of_one_name(tmp_path):
    def averaging(rate):
        def hook(state, moment):
            ema[0].bias.data.lerp_(state.params["0.bias"], rate)

        ema = mlp()
        return with_hook(hook)

    saves = with_checkpoints(tmp_path, every=9)
    run(training(mlp(), DATA, 4, averaging(0.5), averaging(0.1), saves), 1)
    with pytest.raises(ValueError, match="not clear which"):
        run(training(mlp(), DATA, 4, averaging(0.1), saves, epochs=2), 1)


def test_no_check_uses_up_an_iterator(tmp_path):
    def making():
        weights = iter(range(1, 99))
        return lambda model, batch: mse(model, batch) / next(weights)

    step = training(model := mlp(), DATA, 4, with_checkpoints(tmp_path, every=1), loss=making())
    with pytest.warns(UserWarning, match="captured the iterator"):
        assert_matches(run(step, 1).state, plain(model, batches_of(DATA, 4), making()))


def test_a_hooks_counter_beside_an_average_gets_a_warning(tmp_path):
    def hook(state, moment):
        count[0] += 1
        ema[0].bias.data.lerp_(state.params["0.bias"], 1 / count[0])

    count, ema = [0], mlp()
    with pytest.warns(UserWarning, match="and also count,"):
        run(
            training(mlp(), DATA, 4, with_hook(hook, every=1), with_checkpoints(tmp_path, every=9)),
            1,
        )


def test_a_finished_run_whose_last_hook_has_changed_its_loss_is_the_same_run(tmp_path):
    def loss(model, batch):
        return mse(model, batch) * config["weight"]

    config, model = {"weight": 1}, mlp()
    more = with_hook(lambda *_: config.update(weight=0.5)), with_checkpoints(tmp_path, every=9)
    for _ in range(2):
        assert run(training(model, DATA, 4, *more, loss=loss), 2).state.step == 5
    with pytest.warns(UserWarning, match="its loss was"):
        run(training(model, DATA, 4, *more, loss=loss, epochs=2), 2)
