"""A state may hold any tensor that torch can train with: torchao's, and buffers that grow."""

import functools
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    per_block,
    plain,
    report,
    rows,
    run,
    state_of,
    training,
    validating,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn import with_checkpoints
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error:with_checkpoints", "error:The optimizer keeps")
DATA = rows(23, torch.float32)
BATCHES = batches_of(DATA, 5)


def network():
    torch.manual_seed(0)  # torchao leaves the slots of a small weight plain.
    return nn.Sequential(
        nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2)
    )


def low_bit(name, compiled=False):
    def stance(name):
        return lambda *_: torch.compiler.set_stance(name) and None

    def make(params):
        import torchao.optim

        optimizer = getattr(torchao.optim, name)(params, lr=0.01)
        if not compiled:  # Its compiler takes half a minute.
            optimizer.register_step_pre_hook(stance("force_eager"))
            optimizer.register_step_post_hook(stance("default"))
        return optimizer

    return make


def trained_only(params):
    return torch.optim.SGD([param for param in params if param.requires_grad], 0.1)


def quantised(kind):
    from torchao import quantization
    from torchao.prototype import quantized_training

    model = network()
    if kind == "nf4":
        model[2].weight = nn.Parameter(quantization.to_nf4(model[2].weight.detach()), False)
    elif kind == "int8":
        quantization.quantize_(model[2].requires_grad_(False), quantization.Int8WeightOnlyConfig())
    elif kind == "mixed":
        quantization.quantize_(model[2], quantized_training.Int8MixedPrecisionTrainingConfig())
    else:
        quantization.quantize_(model[2], quantized_training.int8_weight_only_quantized_training())
    return model


@torch.no_grad()
def outputs(model):
    return model(DATA.tensors[0])


CASES = {
    "AdamW8bit": (network, low_bit("AdamW8bit")),
    "AdamW4bit": (network, low_bit("AdamW4bit")),
    "AdamWFp8": (network, low_bit("AdamWFp8")),
    "a frozen int8 weight": (functools.partial(quantised, "int8"), trained_only),
    "a frozen nf4 weight": (functools.partial(quantised, "nf4"), trained_only),
    "a trained subclass": (functools.partial(quantised, "mixed"), trained_only),
}
every_case = pytest.mark.parametrize(("make", "optimizer"), CASES.values(), ids=CASES)


@every_case
def test_direct_calls_are_exact_and_pure(make, optimizer):
    states = [state_of(make(), optimizer)]
    for batch in BATCHES:
        states.append(ddpfn.train_step(mse)(states[-1], batch)[0])
    for count in (2, 5):
        expected = plain(make(), BATCHES[:count], optimizer=optimizer)
        close(outputs(states[count].to_module()), outputs(expected), 0)


def assert_resumes(make, optimizer, folder, runner, worlds, *more):
    for steps, world in zip((2, 5), worlds, strict=True):
        parts = with_checkpoints(folder, every=1), validating(mse, DATA), ddpfn.with_best_state()
        result = runner(
            training(make(), DATA, 5, *parts, *more, optimizer=optimizer, steps=steps), world
        )
    expected = plain(make(), BATCHES, optimizer=optimizer)
    for model in (result.state.to_module(), ddpfn.load_weights(folder, make())):
        close(outputs(model), outputs(expected), 1e-5)
        assert type(model[2].weight) is type(expected[2].weight)
    return result


@every_case
def test_it_trains_saves_and_resumes(make, optimizer, tmp_path):
    def own(step):
        return lambda state, batch: step(state, batch)

    assert_resumes(make, optimizer, tmp_path, simulate, (2, 3), own)


@pytest.mark.parametrize(
    ("case", "wrapper"),
    [
        ("AdamW8bit", None),
        ("AdamW8bit", per_block),
        pytest.param("a frozen nf4 weight", DDP, marks=pytest.mark.slow),
        pytest.param("a trained subclass", per_block, marks=pytest.mark.slow),
    ],
)
def test_on_real_ranks(case, wrapper, tmp_path):
    wrap = [ddpfn.wrap_with(wrapper)] if wrapper else []
    state = assert_resumes(*CASES[case], tmp_path, run, (2, 1), *wrap).state
    if case == "AdamW8bit":
        assert type(state.opt_state["slots"]["2.weight"]["exp_avg"]).__name__ == "OptimState8bit"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_with_torchaos_compiler_and_through_torch_save(tmp_path):
    state = assert_resumes(
        network, low_bit("AdamW8bit", compiled=True), tmp_path, run, (2, 3)
    ).state
    torch.save(state, file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    close(*(one.opt_state["slots"]["2.weight"]["exp_avg"].codes for one in (stored, state)), 0)


@pytest.mark.slow
def test_shards_that_cannot_be_joined_stop_the_first_step():
    step = training(network(), DATA, 5, ddpfn.wrap_with(per_block), optimizer=low_bit("AdamW4bit"))
    with pytest.raises(ValueError, match=r"cannot be joined.*divides its rows") as caught:
        run(step, 3)
    assert "in step 1." in report(caught.value)


def test_weights_that_are_rounded_at_random_stay_equal_and_resume_bit_for_bit(tmp_path):
    def go(*more, **options):
        step = training(
            quantised("trained"), DATA, 5, *more, optimizer=low_bit("_AdamW"), **options
        )
        return outputs(simulate(step, 2).state.to_module())

    go(with_checkpoints(tmp_path, every=1), steps=2)
    close(go(with_checkpoints(tmp_path, every=1)), whole := go(), 0)
    expected = outputs(plain(quantised("trained"), BATCHES, optimizer=low_bit("_AdamW")))
    assert (whole - expected).norm() < 0.05 * (outputs(network()) - expected).norm()


@pytest.mark.parametrize("order", [1, -1])
def test_a_weight_of_another_class_is_refused(order, tmp_path):
    saved, other = (network, functools.partial(quantised, "mixed"))[::order]
    simulate(training(saved(), DATA, 5, saves := with_checkpoints(tmp_path, every=9), steps=1), 1)
    with pytest.raises(ValueError, match=r"another run: its '2\.weight' is a .*plain tensor"):
        simulate(training(other(), DATA, 5, saves), 1)
    with pytest.raises(ValueError, match=r"another model: its '2\.weight' is a .*plain tensor"):
        ddpfn.load_weights(tmp_path, other())


def test_a_file_does_not_undo_a_quantisation(tmp_path):
    safetensors.torch.save_file(network().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is a Int8Tensor in the model"):
        state_of(quantised("int8"), trained_only, weights=tmp_path)


@pytest.mark.parametrize("case", ["AdamW8bit", "a frozen int8 weight", "a frozen nf4 weight"])
def test_the_testing_tools_take_them(case):
    make, optimizer = CASES[case]
    ddpfn.testing.assert_equivalent(training(make(), DATA, 12, optimizer=optimizer, steps=1))
    ddpfn.testing.assert_pure(ddpfn.train_step(mse), state_of(make(), optimizer), BATCHES[0])


class Tagged(torch.Tensor):
    pass


class TaggingSGD(torch.optim.Optimizer):
    """Its slots have memory of their own, a class, and an attribute that the update needs."""

    def __init__(self, params):
        super().__init__(params, {})

    def notes(self):
        return {"decay": 0.9, "where": (torch.device("cpu"), Path("here"))}

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if not (slots := self.state[param]):
                slots["velocity"] = torch.zeros_like(param).as_subclass(Tagged)
                slots["velocity"].notes = self.notes()
            slots["velocity"].mul_(slots["velocity"].notes["decay"]).add_(param.grad)
            param.sub_(0.1 * slots["velocity"].as_subclass(torch.Tensor))


def test_a_slot_keeps_its_class_and_attributes(tmp_path):
    model, saves = mlp(), with_checkpoints(tmp_path, every=1)
    for steps in (2, 5):
        state = run(training(model, rows(23), 5, saves, optimizer=TaggingSGD, steps=steps), 2).state
    assert_matches(state, plain(model, batches_of(rows(23), 5)))
    assert type(state.opt_state["slots"]["0.bias"]["velocity"]) is Tagged


def test_a_slot_that_cannot_be_saved_stops_the_first_step(tmp_path):
    class Odd(TaggingSGD):
        def notes(self):
            return {"decay": 0.9, "odd": range(3)}

    step = training(mlp(), rows(23), 5, with_checkpoints(tmp_path, every=99), optimizer=Odd)
    with pytest.raises(TypeError, match=r"cannot save .*'velocity'.*'odd'.*a range") as caught:
        simulate(step, 2)
    assert "in step 1." in report(caught.value)


def prepared_for_qat():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *network(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
def test_a_model_that_is_prepared_for_quantisation(tmp_path):
    parts = with_checkpoints(tmp_path, every=1), ddpfn.with_best_state("loss")
    for steps in (2, 5):
        result = run(training(prepared_for_qat(), DATA, 5, *parts, steps=steps), 1)
    assert_matches(result.state, expected := plain(prepared_for_qat(), BATCHES), 1e-6)
    for best in (False, True):
        loaded = ddpfn.load_weights(tmp_path, prepared_for_qat(), best=best)
        close(loaded.state_dict(), expected.state_dict(), 1e-6)


class Growing(nn.Module):
    """Its table is as long as the longest batch so far, or as it was made."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("table", torch.ones(length, dtype=torch.float64))

    def forward(self, x):
        if len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1]).double()
        return x * self.table[: x.shape[1]]


@pytest.mark.filterwarnings("ignore:The model writes to its buffer")
@pytest.mark.parametrize("size", [5, 2], ids=["full", "a rank without rows"])
def test_a_buffer_that_grows_resumes_and_one_that_was_built_larger_is_refused(size, tmp_path):
    def go(length, steps):
        torch.manual_seed(0)
        saves = with_checkpoints(tmp_path, every=1)
        return simulate(training(mlp(Growing(length)), rows(10), size, saves, steps=steps), 3)

    go(2, steps=1)
    torch.manual_seed(0)
    expected = plain(mlp(Growing(2)), batches_of(rows(10), size)[:2])
    assert_matches(go(2, steps=2).state, expected)
    with pytest.raises(ValueError, match=r"'1.table' has shape \(6,\), not \(9,\)"):
        go(9, steps=3)


class Cached(nn.Linear):
    def forward(self, rows):
        longest = max(map(len, rows))
        if len(self.table) < longest:
            self.table = torch.arange(longest).double() + self.offset(rows)
        return super().forward(torch.stack([row @ self.table[: len(row)] for row in rows])[:, None])


@pytest.mark.filterwarnings("error:The model writes to its buffer")
def test_a_cache_that_each_rank_grows_to_its_own_longest_row():
    def loss(model, batch):
        return model(batch).square().mean()

    (model := Cached(1, 1).double()).register_buffer("table", torch.zeros(0).double())
    data, model.offset = [torch.rand(n).double() for n in (2, 5, 3, 4, 9)], lambda rows: 0
    state = simulate(training(model, data, 3, loss=loss, collate_fn=list), 3).state
    assert_matches(state, plain(model, batches_of(data, 3), loss))
    model.offset = lambda rows: rows[0].sum()
    step = training(model, data, 3, loss=loss, collate_fn=list)
    assert_matches(simulate(step, 3).state, plain(model, batches_of(data, 3), loss))
    with pytest.raises(RuntimeError, match=r"'table' the shape \(5,\) on one rank and \(2,\)"):
        simulate(ddpfn.with_local_statistics()(step), 3)
