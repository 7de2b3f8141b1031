"""Parameters with attributes or a class of their own, which optimizers and models go by."""

import io
import logging
import threading

import pytest
import torch
from support import assert_matches, batches_of, mlp, mse, plain, rows, run, state_of, training
from torch import nn

import ddpfn

DATA = rows(11)


class Fast(nn.Parameter):
    def __new__(cls, data, rate):
        param = super().__new__(cls, data)
        param.rate = rate
        return param


class Tagged(torch.Tensor):
    pass


class ByMark(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            marked = isinstance(param, Fast | Tagged)
            param -= 0.05 * (1 + marked) * getattr(param, "rate", 1) * param.grad


def marked(kind):
    torch.manual_seed(0)
    model = mlp()
    if kind == "attribute":
        model[0].bias.rate = 3
    elif kind == "Parameter subclass":
        model[0].bias = Fast(model[0].bias.detach(), 3)
    else:
        model[0].bias = nn.Parameter(model[0].bias.detach().as_subclass(Tagged))
    return model


def trained(model):
    """Plain PyTorch, on the model itself, since a deep copy would lose the marks."""
    optimizer = ByMark(model.parameters())
    for batch in batches_of(DATA, 4):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    return model


every_kind = pytest.mark.parametrize("kind", ["attribute", "Parameter subclass", "Tensor subclass"])


@every_kind
def test_a_stored_state_trains_as_the_model_does(kind):
    torch.save(state_of(model := marked(kind), ByMark), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for batch in batches_of(DATA, 4):
        state, _ = ddpfn.train_step(mse)(state, batch)
    assert_matches(state, trained(marked(kind)))
    bias = state.to_module()[0].bias
    assert (type(bias), vars(bias)) == (type(model[0].bias), vars(model[0].bias))


@every_kind
def test_ranks_train_as_the_model_does(kind, tmp_path):
    parts = marked(kind), DATA, 4, ddpfn.with_checkpoints(tmp_path, every=1)
    run(training(*parts, optimizer=ByMark, steps=1), 2)
    assert_matches(run(training(*parts, optimizer=ByMark), 2).state, trained(marked(kind)))


def test_a_step_does_not_reach_the_attributes_of_the_users_parameters():
    def noting(model, batch):
        model[0].bias.notes.append(model[0].bias.partner is model[0].weight)
        assert all(model[0].bias.notes)
        return mse(model, batch)

    model = mlp()
    vars(model[0].bias).update(notes=[], partner=model[0].weight, doubled=model[0].bias * 2)
    ddpfn.train_step(noting)(state_of(model), DATA[:4])
    assert model[0].bias.notes == []


def test_a_buffer_keeps_its_marks_too():
    def scaled(model, batch):
        return mse(model, batch) * isinstance(model.scale, Tagged) * model.scale.rate

    model = mlp()
    model.register_buffer("scale", torch.ones(2))
    expected = plain(model, batches_of(DATA, 4), lambda *both: 3 * mse(*both))
    model.scale = model.scale.as_subclass(Tagged)
    model.scale.rate = 3
    assert_matches(run(training(model, DATA, 4, loss=scaled), 2).state, expected)


def test_init_sees_the_marks_on_every_rank():
    def init(module):
        for param in module.parameters(recurse=False):
            param.fill_(0.1 * (1 + isinstance(param, Fast)) * getattr(param, "rate", 1))

    with torch.device("meta"):
        hollow = marked("Parameter subclass")
    step = ddpfn.compose(
        ddpfn.train_step(mse),
        ddpfn.with_state(state_of(hollow, ByMark, init=init)),
        ddpfn.with_sharded_sampler(DATA, 4),
    )
    with torch.no_grad():
        model = marked("Parameter subclass").apply(init)
    assert_matches(run(step, 2).state, trained(model))


def test_an_attribute_that_cannot_be_copied_is_shared_and_told():
    def locking(model, batch):
        with model[0].bias.guard["lock"], model[0].weight.guard["lock"]:
            return mse(model, batch)

    model = mlp()
    expected = plain(model, [DATA[:4]])
    model[0].bias.guard = model[0].weight.guard = {"uses": [], "lock": threading.RLock()}
    model[0].bias.log, model[0].bias.kind = logging.getLogger("biases"), torch.strided
    with pytest.warns(UserWarning, match="'guard' of '0.weight' cannot be copied") as warned:
        state = state_of(model)
    assert len(warned) == 1
    assert_matches(ddpfn.train_step(locking)(state, DATA[:4])[0], expected)


def test_a_closure_on_a_parameter_follows_the_working_copy():
    def penalised(model, batch):
        return mse(model, batch) + model[0].bias.penalty()

    model = mlp()
    expected = plain(model, [DATA[:4]], lambda m, b: mse(m, b) + m[0].bias.square().sum())
    model[0].bias.penalty = lambda: model[0].bias.square().sum()
    assert_matches(ddpfn.train_step(penalised)(state_of(model), DATA[:4])[0], expected)


def test_init_does_not_reach_the_attributes_of_the_users_parameters():
    def init(module):
        for param in module.parameters(recurse=False):
            getattr(param.zero_(), "notes", []).append("made")

    with torch.device("meta"):
        hollow = mlp()
    hollow[0].bias.notes = []
    assert not state_of(hollow, init=init).params["0.bias"].any()
    assert hollow[0].bias.notes == []


def test_a_local_class_reaches_ranks_and_does_not_keep_a_state_from_being_stored():
    class Local(nn.Parameter):
        pass

    def scaled(model, batch):
        return mse(model, batch) * isinstance(model[0].bias, Local)

    model = mlp()
    expected = plain(model, batches_of(DATA, 4))
    model[0].bias = Local(model[0].bias.detach())
    torch.save(run(training(model, DATA, 4, loss=scaled), 2).state, file := io.BytesIO())
    with pytest.warns(UserWarning, match="Local, which cannot be imported"):
        assert_matches(torch.load(io.BytesIO(file.getvalue()), weights_only=False), expected)


@pytest.mark.parametrize("mark", [threading.Lock(), lambda: 1], ids=["lock", "lambda"])
def test_a_buffer_is_sent_and_stored_without_what_pickle_refuses(mark):
    model = mlp()
    model.register_buffer("scale", torch.ones(2))
    expected = plain(model, batches_of(DATA, 4))
    model.scale.mark = mark
    with pytest.warns(UserWarning, match="'scale' loses its class and attributes"):
        step = training(model, DATA, 4)
    torch.save(run(step, 2).state, file := io.BytesIO())
    assert_matches(torch.load(io.BytesIO(file.getvalue()), weights_only=False), expected)
    assert model.scale.mark is mark


@pytest.mark.parametrize("kind", ["attribute", "Tensor subclass"])
def test_attributes_that_lead_back_to_their_parameter_are_sent_and_stored(kind):
    model = marked(kind)
    model[0].bias.partner, model[0].weight.partner = model[0].weight, model[0].bias
    model[0].weight.rate = 2
    torch.save(state_of(model, ByMark), file := io.BytesIO())
    step = ddpfn.compose(
        ddpfn.train_step(mse),
        ddpfn.with_state(torch.load(io.BytesIO(file.getvalue()), weights_only=False)),
        ddpfn.with_sharded_sampler(DATA, 4),
    )
    assert_matches(run(step, 2).state, trained(model))


def test_a_parameter_that_a_loss_captures_keeps_such_attributes():
    def scaled(model, batch):
        return mse(model, batch) * getattr(other, "rate", 1)

    other = nn.Parameter(torch.ones(1))
    other.rate, other.group = 3, [other]
    expected = plain(model := mlp(), batches_of(DATA, 4), scaled)
    assert_matches(run(training(model, DATA, 4, loss=scaled), 2).state, expected)


class Config(dict):
    __getattr__ = dict.__getitem__  # So a deep copy raises KeyError.


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


def test_a_gradient_dtype_that_is_lost_is_told():
    model = mlp()
    model[0].bias.grad_dtype = torch.float32
    with pytest.warns(UserWarning, match="the grad_dtype of '0.bias' is not kept") as warned:
        ddpfn.TrainState.create(model)
    assert [one.filename for one in warned] == [__file__]


def test_odd_marks_do_not_keep_a_model_from_training():
    model = mlp()
    model.register_buffer("scale", torch.ones(2))
    expected = plain(model, [DATA[:4]])
    model[0].bias.config, model.scale = Config(rate=1), model.scale.as_subclass(Slotted)
    with pytest.warns(UserWarning, match="loses its class, Slotted|'config' .* cannot be copied"):
        state = state_of(model)
    assert_matches(ddpfn.train_step(mse)(state, DATA[:4])[0], expected)


def test_a_view_that_would_go_stale_is_told():
    model = mlp()
    model[0].weight.first = model[0].weight.detach().clone()
    model[0].weight.row = model[0].weight.data[1]
    with pytest.warns(UserWarning, match=r"'row' of '0\.weight' is a view") as warned:
        state_of(model)
    assert len(warned) == 1


class Heavy(ByMark):
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.velocity = 0.9 * getattr(param, "velocity", 0) + param.grad
            param -= 0.05 * param.velocity


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_optimizer_that_keeps_its_state_on_the_parameters_is_told(wrapped):
    wrap = [ddpfn.wrap_with(nn.parallel.DistributedDataParallel)] * wrapped
    with pytest.warns(UserWarning, match=r"optimizer keeps '0\.bias\.velocity'") as warned:
        run(training(mlp(), DATA, 4, *wrap, optimizer=Heavy, steps=1), 2)
    assert len(warned) == 1


class WithSpare(torch.optim.SGD):
    def step(self):
        if len(self.param_groups) == 1:
            (spare := torch.zeros(1)).scale = 1.0
            self.add_param_group({"params": [spare]})
        super().step()


def test_an_optimizer_may_mark_a_tensor_of_its_own():
    model, optimizer = mlp(), lambda params: WithSpare(params, 0.1)
    state = run(training(model, DATA, 4, optimizer=optimizer, steps=1), 1).state
    assert_matches(state, plain(model, [DATA[:4]], optimizer=optimizer))
