"""The plain result on an accelerator: with a device a rank, and with two ranks that share one."""

import copy

import accelerator
import pytest
import ragged as ragged_text
import torch
from accelerator import KIND, MOST, REAL, is_on_device, only_strict, run_anyhow, run_sharing
from losses import EXACT, WEIGHTS, loss_of, network, ragged
from support import (
    adamw,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    sequences,
    state_of,
    training,
    validating,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import ddpfn

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")


@pytest.fixture(params=["own", "shared"])
def run(request):
    if request.param == "own":
        return lambda step: accelerator.run(step, min(MOST, 3))
    return lambda step: run_sharing(step, 2)


def on_device(model, batch):
    assert batch[0].device == ddpfn.device() and is_on_device(batch[0])
    return mse(model, batch), {
        "targets": ddpfn.Gather(batch[1]),
        "sums": ddpfn.Sum(batch[1].sum(0)),
    }


def test_ragged_batches(run):
    model, data = mlp(), rows(23)
    result = run(training(model, data, 11, ddpfn.with_no_sync(3), loss=on_device, clip=0.3))
    assert_matches(result.state, plain(model, batches_of(data, 11), clip=0.3))
    close(result.metrics["targets"], data.tensors[1])
    close(result.metrics["sums"], data.tensors[1].sum(0))


@pytest.mark.parametrize("wrapper", [DDP, fully_shard])
def test_wrappers(wrapper):
    model, data = mlp(), rows(23)
    step = training(model, data, 11, ddpfn.with_no_sync(2), ddpfn.wrap_with(wrapper))
    assert_matches(accelerator.run(step, min(MOST, 2)).state, plain(model, batches_of(data, 11)))


def test_fsdps_mixed_precision_leaves_the_targets_alone():
    def loss(model, batch):
        out = model(batch[0])
        assert out.dtype == torch.bfloat16
        return F.mse_loss(out.float(), batch[1]), {"most": ddpfn.Max(batch[1])}

    data = TensorDataset(torch.randn(6, 4), torch.full((6, 2), 1001.0))
    wrap = ddpfn.wrap_with(fully_shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    step = training(mlp(dtype=torch.float32), data, 6, wrap, ddpfn.with_audit(False), loss=loss)
    assert accelerator.run(step, min(MOST, 2)).metrics["most"] == 1001


@pytest.mark.parametrize("name", EXACT)
def test_an_unchanged_loss_with_slices_that_count_nothing(name, monkeypatch):
    model, data, loss = network(), ragged(), loss_of(EXACT[name])
    expected = plain(model, DataLoader(data, 5), loss)
    monkeypatch.setattr("losses.WEIGHTS", WEIGHTS.to(KIND))
    step, state = ddpfn.with_no_sync(5)(ddpfn.train_step(loss)), state_of(model.to(KIND))
    for batch in DataLoader(data, 5):
        state, _ = step(state, ddpfn.core.rows.to_device(batch, torch.device(KIND)))
    assert_matches(ddpfn.TrainState.create(state.to_module().cpu()), expected)


def test_a_mean_whose_empty_slice_has_a_gradient_of_nan():
    def mean(model, batch):
        kept = batch[1] != -100
        return (model(batch[0]).square().sum(-1) * kept).sum() / kept.sum()

    def declared(model, batch):
        count = (batch[1] != -100).sum()
        return ddpfn.Mean(mean(model, batch) * count, count)

    model, data = sequences([3, 5, 2, 7, 0, 4, 0, 9])
    state = run_anyhow(training(model, data, 4, ddpfn.with_no_sync(2), loss=declared), 2).state
    assert_matches(state, plain(model, batches_of(data, 4), mean))


@pytest.mark.parametrize("micro", [1, 2])
def test_a_loss_across_rows(run, micro):
    def loss(model, batch):
        scores = model(batch[0]) @ batch[1].T
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    model, data = mlp(), rows(16)
    state = run(training(model, data, 7, ddpfn.with_no_sync(micro), loss=loss)).state
    assert_matches(state, plain(model, batches_of(data, 7), loss))


def test_sync_batchnorm(run):
    model, data = mlp(nn.BatchNorm1d(6)), rows(24)
    state = run(training(model, data, 7, ddpfn.with_sync_batchnorm())).state
    assert_matches(state, plain(model, batches_of(data, 7)))


class Counting(nn.Module):
    """It writes to its buffer only in its sixth forward, in a way that torch does not count."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()).double())

    def forward(self, x):
        if len(x) == 1:
            self.seen.data += 1
        return x + self.seen


def test_a_write_to_a_buffer_that_torch_does_not_count_is_kept():
    model, data = mlp(Counting()), rows(11)
    state = accelerator.run(training(model, data, 2, epochs=2), 1).state
    assert_matches(state, plain(model, batches_of(data, 2, epochs=2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    model, data = mlp(dtype=torch.float32), rows(23, torch.float32)
    state = run_anyhow(training(model, data, 12, ddpfn.with_autocast(dtype)), 2).state
    assert_matches(state, plain(model, batches_of(data, 12)), torch.finfo(dtype).eps)


@pytest.mark.parametrize("has_lengths", [False, True])
def test_dealt_slices_and_the_order_of_what_is_gathered(run, has_lengths):
    def loss(model, batch):
        assert (
            not REAL or batch["tokens"].shape[0] == 1 or not torch.backends.cuda.cudnn_sdp_enabled()
        )
        values = {"seen": ddpfn.Gather(batch["number"]), "size": ddpfn.Sum(batch["tokens"].numel())}
        return ragged_text.next_token(model, batch), values

    model, data = ragged_text.language_model(), ragged_text.text(49)
    lengths = ragged_text.lengths_of(data)
    more = {"loss": loss, "lengths": lengths if has_lengths else None, "pin_memory": REAL}
    result = run(ragged_text.tuning(model, data, 24, ddpfn.with_no_sync(4), **more))
    assert_matches(result.state, ragged_text.plainly(model, data, 24))
    assert result.metrics["seen"].tolist() == list(range(49))
    assert result.metrics["size"] < 1.45 * sum(lengths)


def test_a_checkpoint_moves_between_the_cpu_and_the_device(run, tmp_path):
    model, data = mlp(), rows(23)

    def until(steps):
        saving = ddpfn.with_checkpoints(tmp_path, every=1)
        return training(model, data, 5, saving, optimizer=adamw, steps=steps)

    ddpfn.run_distributed(until(1), 2, device="cpu")
    run(until(3))
    state = ddpfn.run_distributed(until(5), 3, device="cpu").state
    assert_matches(state, plain(model, batches_of(data, 5), optimizer=adamw))


def test_virtual_ranks_repeat_their_dropout():
    step = training(mlp(nn.Dropout()), rows(23), 11, ddpfn.with_virtual_ranks(3))
    one, two = (run_sharing(step, size).state for size in (1, 2))
    close(one.params, two.params, 0)


def test_captured_modules_follow_the_step_to_its_device():
    import torchmetrics

    teacher, criterion = mlp().eval(), nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]).double())
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def loss(model, batch):
        with torch.no_grad():
            target = teacher(batch[0]).argmax(1)
        return criterion(model(batch[0]), target)

    def check(model, batch):
        accuracy.update(model(batch[0]), teacher(batch[0]).argmax(1))
        return {"accuracy": accuracy}

    model, data = mlp(), rows(23)
    result = run_anyhow(training(model, data, 11, validating(check, data), loss=loss), 2)
    assert_matches(result.state, expected := plain(model, batches_of(data, 11), loss))
    right = expected(data.tensors[0]).argmax(1) == teacher(data.tensors[0]).argmax(1)
    close(float(result.metrics["val_accuracy"]), right.double().mean().item(), 1e-6)


def test_a_captured_tensor_gets_a_note():
    weights = torch.ones(2).double()
    step = training(mlp(), rows(5), 5, loss=lambda m, b: (m(b[0]) * weights).mean())
    with pytest.raises(RuntimeError, match=r"\.to\(ddpfn.device\(\)\)"):
        accelerator.run(step, 1)


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    def step(state, batch):
        return state, {"well": is_on_device(batch.data) and batch.batch_sizes.is_cpu}

    packed = ddpfn.with_batches(lambda _: [pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])])
    counted = ddpfn.with_rows(lambda batch: 2, lambda batch, *_: batch)
    assert accelerator.run(ddpfn.compose(step, packed, counted), 1).metrics["well"] == 1


def test_a_direct_call_computes_where_the_model_was():
    model, batch = mlp(), rows(7).tensors
    state = state_of(copy.deepcopy(model).to(KIND))
    step = ddpfn.with_no_sync(2)(ddpfn.train_step(on_device))
    state, _ = step(state, [part.to(KIND) for part in batch])
    assert all(map(is_on_device, state.params.values()))
    assert_matches(ddpfn.TrainState.create(state.to_module().cpu()), plain(model, [batch]))


@only_strict
@pytest.mark.filterwarnings("ignore:BatchNorm layer")
def test_a_device_without_float64():
    def loss(model, batch):
        errors = (model(batch[0]) - batch[1]).square().sum(1)
        return errors[batch[1][:, 0] > -1].mean(), {"error": ddpfn.Mean.of(errors, errors > 0)}

    def start():
        import strict_device

        strict_device.has_float64 = False
        return state_of(model)

    model, data = mlp(nn.BatchNorm1d(6), dtype=torch.float32), rows(24, torch.float32)
    local = ddpfn.with_local_statistics()
    feed, micro = ddpfn.with_sharded_sampler(data, 12), ddpfn.with_no_sync(2)
    step = ddpfn.compose(ddpfn.train_step(loss), ddpfn.with_state(start), feed, micro, local)
    result, expected = accelerator.run(step, 2), ddpfn.testing.simulate(step, 2)
    accelerator.strict.has_float64 = True
    close(result.state.params, expected.state.params, 1e-6)
    close(result.metrics, expected.metrics, 1e-6)
