"""What a forward changes is kept in the state, or the run stops or says that it is not."""

import types
import warnings

import pytest
import torch
from support import (
    F64,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    run,
    training,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

DATA = rows(19)


class Layer(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.count, self.kept, self.queue = act, 0, None, []
        self.total, self.rng = torch.zeros((), dtype=F64), torch.Generator().manual_seed(0)
        self.codebook = nn.Parameter(torch.ones(6, dtype=F64))
        self.register_buffer("late", None)

    def forward(self, x):
        out = self.act(self, x)
        return x * self.codebook if out is None else out


def warm_up(self, x):
    self.count += 1
    return x * min(1, self.count / 9)


def reversal(self, x):
    self.count += 1
    return x.detach() + (x - x.detach()) / self.count


def recurrent(self, x):
    out = x if self.kept is None else x + self.kept
    self.kept = x.detach().mean(0)
    return out


def first_batch(self, x):
    if self.late is None:
        self.late = x.detach().mean(0)
    return x - self.late


def queue(self, x):
    self.queue.append(x.detach().mean())
    return x + sum(self.queue)


def in_place(self, x):
    return x + self.total.add_(x.detach().mean())


def on_a_parameter(self, x):
    self.codebook.uses = getattr(self.codebook, "uses", 0) + 1
    return x * self.codebook / self.codebook.uses


def own_noise(self, x):
    return x + torch.rand((), generator=self.rng)


CARRIED = {
    warm_up: "count",
    reversal: "count",
    recurrent: "kept",
    first_batch: "late",
    queue: "queue",
    in_place: "total",
    on_a_parameter: "codebook.uses",
}


@pytest.mark.parametrize("act", CARRIED)
def test_what_a_forward_carries_to_the_next_stops_a_run_with_checkpoints(act, tmp_path):
    saves = ddpfn.with_checkpoints(tmp_path, every=9)
    with pytest.raises(ddpfn.SplitError, match=f"changed model.1.{CARRIED[act]},.*A resume"):
        simulate(training(mlp(Layer(act)), DATA, 4, saves), 1)


@pytest.mark.parametrize("act", CARRIED)
@pytest.mark.parametrize(("world", "micro"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_without_them_it_is_exact_and_told_to_be_left_out_or_stops(act, world, micro):
    model, data = mlp(Layer(act)), rows(24)
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            result = simulate(training(model, data, 6, ddpfn.with_no_sync(micro)), world)
    except ddpfn.SplitError as error:
        assert (world, micro) != (1, 1) and f"changed model.1.{CARRIED[act]}," in str(error)
        return
    assert [f"carries model.1.{CARRIED[act]} " in str(one.message) for one in warned] == [True]
    expected = plain(model, batches_of(data, 6))
    close(result.state.params, {name: p.detach() for name, p in expected.named_parameters()})


def test_a_layers_own_generator_gets_a_warning():
    with pytest.warns(UserWarning, match=r"its own generator, model\.1\.rng"):
        simulate(training(mlp(Layer(own_noise)), DATA, 4), 2)


class WarmUp(Layer):
    forward = warm_up


@pytest.mark.parametrize("wrapper", [DDP, fully_shard])
def test_it_stops_under_a_wrapper_too(wrapper, tmp_path):
    more = ddpfn.wrap_with(wrapper), ddpfn.with_checkpoints(tmp_path, every=9)
    with pytest.raises(ddpfn.SplitError, match=r"changed model\.1\.count"):
        run(training(mlp(WarmUp(None)), DATA, 4, *more), 2)


class Used(Layer):
    def forward(self, x):
        self.total.uses = getattr(self.total, "uses", 0) + 1
        return x * self.codebook / self.total.uses


def test_a_sharded_model_is_told_of_a_buffers_attribute():
    layer = Used(None)
    del layer.total
    layer.register_buffer("total", torch.zeros(()))
    with pytest.warns(UserWarning, match=r"carries model\.1\.total\.uses"):
        run(training(mlp(layer), DATA, 4, ddpfn.wrap_with(fully_shard)), 2)


def test_the_marks_that_compiling_leaves_cost_no_further_calls():
    def loss(model, batch):
        calls.append(model)
        return compiled(model, batch)

    compiled, calls = torch.compile(mse, backend="eager"), []
    simulate(training(mlp(), DATA, 4, loss=loss), 1)
    assert vars(calls[0][0].weight), "torch no longer marks parameters."
    assert len(calls) == len(batches_of(DATA, 4))


def attention_map(self, x):
    self.kept = x.softmax(-1)


def statistics(self, x):
    self.count += len(x)
    self.queue.append(x.mean().item())


def cache(self, x):
    if len(x) > self.count:
        self.count, self.kept = len(x), torch.ones(len(x), 1)
    return x * self.kept[: len(x)]


@pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("act", [attention_map, statistics, cache])
def test_no_alarm_for_what_is_only_written_or_cached(act):
    def make():
        torch.manual_seed(0)
        model = mlp(Layer(act))
        nn.utils.weight_norm(model[0])
        return model

    result = simulate(training(make(), DATA, 4, ddpfn.with_no_sync(2)), 3)
    expected = make()
    expected[0].weight = expected[0].weight.detach()
    assert_matches(result.state, plain(expected, batches_of(DATA, 4)))


def graph(weight=1.0):
    """In dense form it would take 8 TB."""
    edges, weights = [[0, 5], [3, 0]], torch.tensor([weight, 2.0], dtype=F64)
    return torch.sparse_coo_tensor(edges, weights, (10**6, 10**6), check_invariants=True).coalesce()


def ragged(weight=1.0):
    parts = [torch.tensor([weight], dtype=F64), torch.ones(2, dtype=F64)]
    return torch.nested.nested_tensor(parts, layout=torch.jagged)


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Sparse")
@pytest.mark.parametrize("make", [graph, ragged])
def test_an_attribute_may_be_a_tensor_that_has_no_dense_form(make):
    def reading(self, x):
        return x * self.kept.values()[0]

    def growing(self, x):
        self.kept = make(float(self.kept.values()[0]) + 1)
        return reading(self, x)

    model = mlp(layer := Layer(reading))
    layer.kept = make(3.0)
    assert_matches(run(training(model, DATA, 4), 2).state, plain(model, batches_of(DATA, 4)))
    layer.act = growing
    with pytest.warns(UserWarning, match=r"carries model\.1\.kept"):
        simulate(training(model, DATA, 4), 1)


def test_a_parameter_that_a_forward_replaces_is_refused():
    def replace(self, x):
        self.codebook = nn.Parameter(0.9 * self.codebook.detach() + x.detach().mean(0))

    with pytest.raises(RuntimeError, match=r"replaced the parameter '1\.codebook'.*buffer"):
        simulate(training(mlp(Layer(replace)), DATA, 4), 1)


@pytest.mark.parametrize(("world", "synced"), [(1, False), (3, True)])
def test_a_batchnorm_layer_with_a_forward_on_the_instance(world, synced):
    model = mlp(layer := nn.BatchNorm1d(6))
    layer.forward = types.MethodType(lambda self, x: nn.BatchNorm1d.forward(self, x) * 2, layer)
    result = simulate(training(model, DATA, 4, *[ddpfn.with_sync_batchnorm()] * synced), world)
    assert_matches(result.state, plain(model, batches_of(DATA, 4)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "value", [2**60 + 1, 1 + 2j, True, torch.tensor(0.1, dtype=torch.bfloat16)], ids=str
)
def test_a_buffer_that_a_forward_changes_keeps_its_bits(value):
    def write(self, x):
        self.mark.copy_(torch.as_tensor(value))

    model = nn.Sequential(mlp(layer := Layer(write)).float()).to(F64)
    layer.register_buffer("odd", torch.zeros(3, dtype=torch.uint8))
    layer.register_buffer("mark", torch.zeros_like(torch.as_tensor(value)))
    state = simulate(training(model, DATA, 4), 3).state
    assert torch.equal(state.buffers["0.1.mark"], torch.as_tensor(value))


@pytest.mark.parametrize("runner", [run, simulate], ids=["launched", "simulated"])
def test_the_model_from_outside_is_refused_at_a_later_call(runner):
    def loss(given, batch):
        late = batch[0][0, 0] in DATA.tensors[0][12:, 0]
        return mse(given, batch) + (mse(model, batch) if late else 0)

    model = mlp()
    with pytest.raises(ValueError, match="rather than a model from outside"):
        runner(training(model, DATA, 4, loss=loss), 2)
