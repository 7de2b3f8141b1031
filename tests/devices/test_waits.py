"""How often a step makes the host wait for the device, and when its sums begin."""

import pytest
import torch
from accelerator import MOST, counting_waits, only_strict, run, run_anyhow
from support import mlp, mse, report, rows, sequences, token_loss, token_mean, training
from torch import nn

import ddpfn


def waits_of(model, data, *transforms, **options):
    """Those of the seventh step on two ranks, which no occasional check falls on."""

    def counting(step):
        def counted(state, batch):
            seventh = state.step == 6
            with counting_waits() as places:
                state, metrics = step(state, batch)
            return state, {**metrics, "waits": ddpfn.Gather([places] * seventh)}

        return counted

    step = ddpfn.compose(training(model, data, 8, *transforms, steps=7, **options), counting)
    if MOST < 2:  # Sums between ranks that share a device pass through the host.
        return run(step, 1).metrics["waits"][0]
    return max(run(step, 2).metrics["waits"], key=len)


def test_none_for_a_mean_over_rows_with_clipping_and_micro_batches():
    assert waits_of(mlp(), rows(64), ddpfn.with_no_sync(4), clip=0.1) == []


def test_none_for_constant_buffers():
    assert waits_of(mlp(*(nn.BatchNorm1d(6).eval() for _ in range(10))), rows(64)) == []


@pytest.mark.parametrize("loss", [token_loss, token_mean])
def test_one_for_the_counts_of_all_micro_batches(loss):
    model, data = sequences(list(range(1, 33)) * 2)
    assert len(waits_of(model, data, ddpfn.with_no_sync(4), loss=loss)) == 1


def test_one_for_skipping():
    assert len(waits_of(mlp(), rows(64), ddpfn.with_skip_nonfinite())) == 1


def test_one_for_merging_any_number_of_metrics():
    def loss(model, batch):
        out = model(batch[0])
        values = {"a": ddpfn.Mean.of(out, out > 0), "b": ddpfn.Sum(out.sum(0)), "c": ddpfn.Max(out)}
        return mse(model, batch), values

    assert len(waits_of(mlp(), rows(64), ddpfn.with_allreduce_metrics(), loss=loss)) <= 1


class InputLast(nn.Module):
    """Each layer fills a bucket of its own, and the first to run is the last to be registered."""

    def __init__(self, mark):
        super().__init__()
        self.rest = nn.Sequential(nn.Linear(1900, 1900, False), nn.Linear(1900, 1900, False))
        self.first, self.mark = nn.Linear(1900, 1900, False), mark

    def forward(self, x):
        return self.rest(self.mark(self.first(x)))


def marking(tensor):
    import strict_device

    if tensor.requires_grad:
        tensor.register_hook(lambda _: strict_device.events.append("the first layer's turn"))
    return tensor


@only_strict
def test_sums_begin_in_backward_whatever_the_order_of_the_layers():
    def seen(state, moment):
        import strict_device

        moment.log({"events": [one for one in strict_device.events if one != "a wait"][-4:]})

    watch = ddpfn.with_hook(seen), ddpfn.with_audit(False)
    step = training(
        InputLast(marking), torch.ones(2, 1900), 2, *watch, loss=lambda m, b: m(b).sum()
    )
    events = run_anyhow(step, 2).metrics["events"]
    assert events == ["allreduce_", "allreduce_", "the first layer's turn", "allreduce_"]


@only_strict
@pytest.mark.parametrize("more", [[], [ddpfn.with_no_sync(2)]], ids=["one slice", "two"])
def test_backward_and_the_sum_are_queued_before_the_count_is_read(more):
    def loss(model, batch):
        logits = marking(model(batch[0])).flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch[1].flatten())

    def noting(step):
        def noted(state, batch):
            import strict_device

            strict_device.events.clear()
            state, _ = step(state, batch)
            return state, {"events": ddpfn.Gather([strict_device.events[:]])}

        return noted

    model, data = sequences(list(range(1, 29)) * 2)
    step = ddpfn.compose(training(model, data, 8, *more, loss=loss), noting)
    backwards = ["the first layer's turn"] * (1 + len(more))
    assert run(step, 2).metrics["events"][-2:] == [[*backwards, "allreduce_", "a wait"]] * 2


@only_strict
def test_none_for_a_large_batch_after_the_first_steps():
    def noting(step):
        def noted(state, batch):
            import strict_device

            places = [place for place in strict_device.waits.elements() if "devices.py" in place]
            return step(state, batch)[0], {"waits": ddpfn.Gather([len(places)])}

        return noted

    step = training(mlp(), rows(4 * 5000), 5000, ddpfn.with_audit(False))
    uploads = run(ddpfn.compose(step, noting), 1).metrics["waits"]
    assert uploads[1:] == [uploads[1]] * 3


@only_strict
def test_a_device_that_still_waits_for_a_rank_is_not_read_for_a_save(tmp_path):
    def fail(state, moment):
        import strict_device

        strict_device.stalled, ddpfn.run.endings._PATIENCE_FOR_THE_BUSY = True, 0
        raise LookupError

    more = ddpfn.with_hook(fail, every=2), ddpfn.with_checkpoints(tmp_path, every=99)
    with pytest.raises(LookupError) as caught:
        run(training(mlp(), rows(9), 3, *more), 1)
    assert "still waits" in report(caught.value) and not list(tmp_path.glob("step-*"))
