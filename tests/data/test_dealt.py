"""The plan Dealt spares padding, gives one process's result, and steps back where it would not."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from ragged import (
    batches_of,
    collate,
    counting,
    language_model,
    lengths_of,
    next_token,
    plainly,
    text,
    tuning,
)
from support import (
    assert_matches,
    assert_same_bits,
    close,
    every_transport,
    per_block,
    plain,
    run,
    state_of,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import IterableDataset, TensorDataset

import ddpfn
from ddpfn import with_no_sync
from ddpfn.testing import assert_equivalent, simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
ROWS, SIZE = text(97), 24  # The last batch has one row.
LENGTHS = lengths_of(ROWS)
REAL, PADDED = sum(LENGTHS), sum(batch["tokens"].numel() for batch in batches_of(ROWS, SIZE))
with_and_without = pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["sizes", "lengths"])


def assert_dealt(result, model, loss=next_token):
    assert_matches(result.state, plainly(model, ROWS, SIZE, loss))
    assert REAL <= result.metrics["padded"] < 1.45 * REAL < 0.6 * PADDED


@with_and_without
@pytest.mark.parametrize("world", [1, 2, 3])
def test_slices_hold_little_padding(world, lengths):
    model, losses = language_model(), []
    step = tuning(model, ROWS, SIZE, with_no_sync(4), loss=counting(next_token), lengths=lengths)
    assert_dealt(result := simulate(step, world), model)
    plainly(model, ROWS, SIZE, losses=losses)
    close([row["loss"] for row in result.history], losses)


@with_and_without
@pytest.mark.parametrize(
    ("more", "options"),
    [
        ([], {"num_workers": 2}),
        ([ddpfn.wrap_with(DDP)], {}),
        ([ddpfn.wrap_with(per_block)], {}),
    ],
    ids=["workers", "ddp", "fsdp"],
)
def test_on_real_ranks(more, options, lengths):
    model, more = language_model(), [with_no_sync(3), *more]
    step = tuning(model, ROWS, SIZE, *more, loss=counting(next_token), lengths=lengths, **options)
    assert_dealt(run(step, 2), model)


@every_transport
def test_lengths_without_slices_deal_over_the_ranks(runner):
    model = language_model()
    result = runner(tuning(model, ROWS, SIZE, loss=counting(next_token), lengths=LENGTHS), 4)
    assert_dealt(result, model)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 0), (2, 1)])
def test_a_stream_is_dealt_within_each_rank(world, workers):
    model, loss = language_model(), counting(next_token)
    step = tuning(model, Stream(), SIZE, with_no_sync(4), loss=loss, num_workers=workers)
    assert_dealt(run(step, world), model)


def own(change, loss, lengths=None, model=None):
    def step(state, batch):
        state, grads, values = ddpfn.grad(loss)(state, change(batch, state.step))
        return state.apply_gradients(grads), values

    feed = ddpfn.with_sharded_sampler(ROWS, SIZE, collate_fn=collate, lengths=lengths)
    return ddpfn.compose(step, with_no_sync(4), ddpfn.with_state(state_of(model)), feed)


@with_and_without
@pytest.mark.parametrize("change", [lambda b, _: b, lambda b, _: dict(b)], ids=["as is", "copied"])
def test_a_step_of_ones_own_that_leaves_its_batch_alone(change, lengths):
    model = language_model()
    assert_dealt(simulate(own(change, counting(next_token), lengths, model), 2), model)


def late_and_unseen(batch, step):
    if step == 2:
        batch["tokens"].numpy()[:, 1] = 3
    return batch


CHANGES = {
    "rebuilt": lambda batch, _: batch | {"tokens": batch["tokens"].clamp(max=7)},
    "in place": lambda batch, _: (batch["tokens"].clamp_(max=7), batch)[1],
    "late": late_and_unseen,
}


@with_and_without
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_step_that_changes_its_batch_trains_on_what_it_made(change, world, lengths):
    model = language_model()
    batches = [change(batch, n) for n, batch in enumerate(batches_of(ROWS, SIZE))]
    state = simulate(own(change, next_token, lengths, model), world).state
    assert_matches(state, plain(model, batches, next_token))


def pooled(model, batch):
    mask = batch["tokens"][..., None] != 0
    return (model(batch["tokens"]) * mask).sum(1) / mask.sum(1)


def preferring(scores):
    return -F.logsigmoid(scores[0::2, 0] - scores[1::2, 0]).mean()


def contrastive(model, batch):
    x = pooled(model, batch)
    return F.cross_entropy(x[:, :5] @ x[:, 5:10].T, torch.arange(len(x)))


REFUSING = {
    "it reads the padding": lambda m, b: m(b["tokens"]).mean(1).square().mean(),
    "it averages the padding": lambda m, b: m(b["tokens"]).square().mean(),
    "pairs": lambda m, b: preferring(pooled(m, b)),
    "gathered pairs": lambda m, b: preferring(ddpfn.all_gather(pooled(m, b))),
    "neighbours": lambda m, b: (pooled(m, b) - pooled(m, b).roll(1, 0)).square().mean(),
    "contrastive": contrastive,
}


@with_and_without
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("loss", REFUSING.values(), ids=REFUSING)
def test_a_loss_that_a_deal_would_change(loss, world, lengths):
    model, rows = language_model(), ROWS[:96]
    step = tuning(model, rows, SIZE, with_no_sync(3), loss=loss, lengths=lengths and lengths[:96])
    assert_matches(simulate(step, world).state, plainly(model, rows, SIZE, loss))


@pytest.mark.parametrize("world", [1, 2])
def test_padding_that_first_comes_between_two_audits(world):
    rows = [{"number": n, "tokens": [1 + n % 7] * 6} for n in range(24)] + ROWS[:8]
    model, loss = language_model(), REFUSING["it reads the padding"]
    state = simulate(tuning(model, rows, 8, with_no_sync(2), loss=loss), world).state
    assert_matches(state, plainly(model, rows, 8, loss))


def test_a_collator_that_draws_gives_the_batches_of_one_process():
    def masking(rows):
        batch = collate(rows)
        return batch | {"tokens": batch["tokens"] * (torch.rand(batch["tokens"].shape) < 0.9)}

    def state(world, *more, **options):
        return simulate(
            tuning(model, ROWS, SIZE, *more, collate_fn=masking, **options), world
        ).state

    model = language_model()
    for world, lengths in (1, None), (2, None), (2, LENGTHS):
        close(state(world, with_no_sync(3), lengths=lengths).params, state(1).params)


class Hungry:
    """It changes the rows that it is given, and crops less with each call."""

    calls = 0

    def __call__(self, rows):
        self.calls += 1
        for row in rows:
            row["tokens"].insert(0, 1)
        return collate([row | {"tokens": row["tokens"][: 10 * self.calls]} for row in rows])


def test_a_collator_that_changes_its_rows_and_itself():
    model, step = language_model(), with_no_sync(3)
    state = simulate(tuning(model, text(97), SIZE, step, collate_fn=Hungry()), 1).state
    assert_matches(state, plainly(model, text(97), SIZE, collate=Hungry()))


def test_a_collator_that_pads_to_one_width_gets_even_slices():
    def fixed(rows):
        batch = collate(rows)
        return batch | {"tokens": F.pad(batch["tokens"], (0, 60 - batch["tokens"].shape[1]))}

    more = {"loss": counting(next_token), "collate_fn": fixed}
    assert (
        simulate(tuning(language_model(), ROWS, SIZE, with_no_sync(4), **more), 1).metrics["rows"]
        == 6
    )


@with_and_without
def test_a_collator_that_drops_rows(lengths):
    def dropping(rows):
        return collate([row for row in rows if row["number"] % 7 != 3])

    def loss(model, batch):
        return next_token(model, batch), {"seen": ddpfn.Gather(batch["number"])}

    model, more = language_model(), {"loss": loss, "collate_fn": dropping, "lengths": lengths}
    result = simulate(tuning(model, ROWS, SIZE, with_no_sync(3), **more), 2)
    assert_matches(result.state, plainly(model, ROWS, SIZE, collate=dropping))
    assert result.metrics["seen"].tolist() == [n for n in range(97) if n % 7 != 3]


def predicting(fn, lengths, *more):
    feed = ddpfn.with_sharded_sampler(ROWS, SIZE, collate_fn=collate, lengths=lengths)
    start = ddpfn.with_state(ddpfn.TrainState.create(language_model()))
    return ddpfn.compose(ddpfn.eval_step(fn), start, feed, with_no_sync(4), *more)


def by_row(model, batch):
    numbers = batch["number"]
    return {
        "rows": ddpfn.Gather(numbers, [f"row {n}" for n in numbers.tolist()]),
        "padded": ddpfn.Sum(batch["tokens"].numel()),
    }


@with_and_without
@pytest.mark.parametrize("more", [[], [ddpfn.with_allreduce_metrics()]], ids=["plain", "allreduce"])
def test_predictions_keep_the_order_of_the_dataset(lengths, more):
    found = simulate(predicting(by_row, lengths, *more), 3).metrics
    assert found["rows"][0].tolist() == list(range(97))
    assert found["rows"][1] == [f"row {n}" for n in range(97)]
    assert found["padded"] < 1.45 * REAL
    outputs = []
    run(predicting(by_row, lengths, *more, ddpfn.with_outputs(outputs.append)), 2)
    assert torch.cat([one["rows"][0] for one in outputs]).tolist() == list(range(97))


class Listing:
    def __init__(self, items):
        self.items = items

    def merge(self, other):
        return Listing(self.items + other.items)

    def compute(self):
        return self.items


@with_and_without
@pytest.mark.parametrize("kind", [ddpfn.Gather, Listing])
def test_a_metric_that_is_not_by_row_keeps_its_order_too(kind, lengths):
    def by_token(model, batch):
        return {"tokens": kind(batch["tokens"][batch["tokens"] != 0].tolist())}

    found = simulate(predicting(by_token, lengths), 2).metrics["tokens"]
    assert found == [token for row in ROWS for token in row["tokens"]]


def test_what_a_step_gathers_itself():
    def listed(step):
        feed = ddpfn.with_sharded_sampler(ROWS, SIZE, collate_fn=collate, lengths=LENGTHS)
        return simulate(ddpfn.compose(lambda s, b: (s, {"x": step(b["number"])}), feed), 3).metrics[
            "x"
        ]

    assert listed(ddpfn.Gather).tolist() == list(range(97))
    joined = listed(lambda x: ddpfn.Gather(ddpfn.all_gather(x)[: SIZE * (ddpfn.rank() == 0)]))
    assert joined.tolist() == list(range(97))
    with pytest.raises(ddpfn.SplitError, match="one entry for each row"):
        listed(lambda x: ddpfn.Gather(x[x % 2 == 0]))


@with_and_without
def test_a_validation_is_sliced_and_dealt(lengths):
    feed = ddpfn.with_sharded_sampler(ROWS, 97, collate_fn=collate, lengths=lengths)
    check = ddpfn.compose(ddpfn.eval_step(counting(next_token)), feed, with_no_sync(5))
    result = simulate(
        tuning(model := language_model(), ROWS, SIZE, ddpfn.with_validation(check)), 2
    )
    close(result.metrics["val_loss"], next_token(plainly(model, ROWS, SIZE), collate(ROWS)).item())
    assert result.metrics["val_padded"] < 1.45 * REAL


@with_and_without
def test_virtual_ranks_keep_their_bits_and_a_resume_does_too(lengths, tmp_path):
    def step(*more, **options):
        more = with_no_sync(3), ddpfn.with_virtual_ranks(3), *more
        return tuning(model, ROWS, SIZE, *more, lengths=lengths, shuffle=True, **options)

    model, saving = language_model(nn.Dropout()), ddpfn.with_checkpoints(tmp_path, every=1)
    run(step(saving, steps=3), 2)
    assert_same_bits(run(step(saving), 3).state, simulate(step(), 1).state)


def test_a_row_draws_the_same_numbers_whichever_rank_it_is_dealt_to():
    class Noisy:
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return ROWS[index] | {"tokens": [random.randint(1, 10) for _ in ROWS[index]["tokens"]]}

    model = language_model()
    dealt = simulate(tuning(model, Noisy(), SIZE, with_no_sync(2), lengths=LENGTHS), 3)
    close(dealt.state.params, simulate(tuning(model, Noisy(), SIZE), 1).state.params)


@pytest.mark.parametrize("kind", ["sampler", "batch_sampler"])
def test_samplers(kind):
    order = [*range(96, 20, -1), 5, 5, 5, 7]
    lists = [order[:30], order[30:33], order[33:]]
    size, given = (None, lists) if kind == "batch_sampler" else (SIZE, order)
    lists = lists if size is None else [order[n : n + size] for n in range(0, len(order), size)]
    step = tuning(
        model := language_model(), ROWS, size, with_no_sync(2), lengths=LENGTHS, **{kind: given}
    )
    expected = plain(model, [collate([ROWS[n] for n in one]) for one in lists], next_token)
    assert_matches(simulate(step, 3).state, expected)


def test_rows_that_are_padded_already_and_cropped_by_the_loss():
    def cropped(model, batch):
        return counting(next_token)(model, {"tokens": batch[0][:, : batch[1].max()]})

    data = TensorDataset(collate(ROWS)["tokens"], torch.tensor(LENGTHS))
    more = {"loss": cropped, "collate_fn": None, "lengths": data.tensors[1]}
    assert_dealt(
        simulate(tuning(model := language_model(), data, SIZE, with_no_sync(3), **more), 2), model
    )


def column():
    import datasets

    return datasets.Dataset.from_dict({"length": LENGTHS[::-1]}).select(range(96, -1, -1))["length"]


@pytest.mark.parametrize(
    "make", [lambda: tuple(LENGTHS), lambda: np.array(LENGTHS, np.uint8), column]
)
def test_kinds_of_lengths(make):
    more = {"loss": counting(next_token), "lengths": make()}
    assert_dealt(
        simulate(tuning(model := language_model(), ROWS, SIZE, with_no_sync(3), **more), 2), model
    )


@pytest.mark.parametrize("lengths", [LENGTHS[::-1], [1] * 97, [1e-9, 1e12] * 48 + [1]])
def test_wrong_lengths_cost_only_speed(lengths):
    for slicing in with_no_sync(3), with_no_sync(max_tokens=40):
        step = tuning(model := language_model(), ROWS, SIZE, slicing, lengths=lengths)
        assert_matches(simulate(step, 2).state, plainly(model, ROWS, SIZE))


@pytest.mark.parametrize(
    ("data", "lengths", "message"),
    [
        (ROWS, LENGTHS[1:], "96 lengths for 97 rows"),
        (ROWS, [*LENGTHS[1:], 0], "that of row 96 is 0"),
        (ROWS, [float("nan"), *LENGTHS[1:]], "positive and finite"),
        (ROWS, [None, *LENGTHS[1:]], "none missing"),
        (ROWS, list(map(str, LENGTHS)), "one number for each row"),
        (ROWS, [row["tokens"] for row in ROWS], "one number for each row"),
        (ROWS, "length", "got 'length'"),
        (ROWS, len, "must hold a number for each row"),
        (Stream(), LENGTHS, "no indices for lengths"),
    ],
)
def test_bad_lengths_are_refused_at_once(data, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ddpfn.with_sharded_sampler(data, SIZE, lengths=lengths)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either"),
        ({"micro_batches": 2, "max_tokens": 9}, "not both"),
        ({"max_tokens": 0}, "least"),
    ],
)
def test_bad_slicings_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        with_no_sync(**arguments)


@with_and_without
@pytest.mark.parametrize("most", [30, 100])
@pytest.mark.parametrize(
    "options", [{}, {"collate_first": True}, {"wrap": DDP}], ids=["dealt", "in order", "ddp"]
)
def test_max_tokens(options, most, lengths):
    def loss(model, batch):
        rows, size = len(batch["tokens"]), batch["tokens"].numel()
        return next_token(model, batch), {"largest": ddpfn.Max(size * (rows > 1))}

    options, model = dict(options), language_model()
    more = [ddpfn.wrap_with(options.pop("wrap"))] if "wrap" in options else []
    slicing = with_no_sync(max_tokens=most)
    step = tuning(model, ROWS, SIZE, slicing, *more, loss=loss, lengths=lengths, **options)
    result = (run if more else simulate)(step, 2)
    assert_matches(result.state, plainly(model, ROWS, SIZE))
    # Where the whole batch is padded to 22 tokens or more, no two rows fit into 30.
    is_one_by_one = most == 30 and options
    assert (
        result.metrics["largest"] == 0
        if is_one_by_one
        else most / 2 < result.metrics["largest"] <= most
    )


def test_max_tokens_counts_tokens_where_the_rows_are_text():
    def tokenise(rows):
        return collate([{"number": 0, "tokens": list(map(len, row.split()))} for row in rows])

    rows = [" ".join("x" * token for token in row["tokens"]) for row in ROWS]
    more = {"loss": counting(next_token), "collate_fn": tokenise}
    result = simulate(
        tuning(model := language_model(), rows, SIZE, with_no_sync(max_tokens=70), **more), 2
    )
    assert_dealt(result, model)
    assert result.metrics["largest"] <= 70


def test_max_tokens_in_a_direct_call_and_for_a_loss_across_rows():
    model, [batch] = language_model(), batches_of(ROWS[:SIZE], SIZE)
    step = with_no_sync(max_tokens=130)(ddpfn.train_step(counting(next_token)))
    state, values = step(state_of(model), batch)
    assert_matches(state, plain(model, [batch], next_token))
    assert 65 < values["largest"].compute() <= 130
    step = tuning(model, ROWS, SIZE, with_no_sync(max_tokens=130), loss=contrastive)
    assert_matches(simulate(step, 2).state, plainly(model, ROWS, SIZE, contrastive))


@with_and_without
def test_assert_equivalent(lengths):
    assert_equivalent(
        tuning(language_model(nn.Dropout()), ROWS, SIZE, with_no_sync(3), lengths=lengths)
    )


@pytest.mark.parametrize("more", [ddpfn.with_audit(False), ddpfn.with_local_statistics()], ids=repr)
def test_rows_stay_in_order_where_nothing_would_check_a_deal(more):
    step = tuning(language_model(), ROWS, SIZE, with_no_sync(4), more, loss=counting(next_token))
    assert simulate(step, 1).metrics["padded"] == PADDED


def test_log_rows_and_progress_show_where_the_time_goes(capsys):
    def step(loss):
        more = with_no_sync(3), ddpfn.with_logging(log.append)
        return tuning(language_model(), ROWS, SIZE, *more, loss=counting(loss), lengths=LENGTHS)

    for loss, world in (next_token, 2), (contrastive, 2), (REFUSING["it reads the padding"], 1):
        log = []
        result = run(step(loss), world, progress=True)
        assert "step_seconds" not in result.history[0]
        for row, batch in zip(log, batches_of(ROWS, SIZE), strict=True):
            assert 0 < row["data_wait_seconds"] < row["step_seconds"]
            close(row["rows_per_second"] * row["step_seconds"], float(len(batch["tokens"])))
            close(row["padding_share"], 1 - batch["tokens"].count_nonzero().item() / row["padded"])
        shown = capsys.readouterr().err
        assert all(part in shown for part in ("s/step", "rows/s", "waiting for data", "% padding"))


@with_and_without
def test_a_metric_of_shapes_shows_the_slices_and_one_that_reads_padding_stays_exact(lengths):
    def shapes(model, batch):
        return {"shapes": ddpfn.Gather([tuple(batch["tokens"].shape)])}

    def unmasked(model, batch):
        return {"mean": ddpfn.Mean.of(batch["tokens"])}

    found = simulate(predicting(shapes, lengths), 2).metrics["shapes"]
    assert len(found) == 33 and sum(rows * width for rows, width in found) < 1.45 * REAL
    total = sum(sum(row["tokens"]) for row in ROWS)
    close(simulate(predicting(unmasked, lengths), 2).metrics["mean"], total / PADDED)


class Drawing:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, rows):
        batch = collate(rows)
        return batch | {"tokens": batch["tokens"].clamp(max=int(self.generator.integers(2, 11)))}


@with_and_without
@pytest.mark.parametrize("world", [1, 2])
def test_a_collator_with_a_generator_of_its_own(world, lengths):
    model = language_model()
    step = tuning(model, ROWS, SIZE, with_no_sync(3), collate_fn=Drawing(), lengths=lengths)
    expected = simulate(tuning(model, ROWS, SIZE, collate_fn=Drawing()), 1)
    close(simulate(step, world).state.params, expected.state.params)


def closure():
    calls = 0

    def cropping(rows):
        nonlocal calls
        calls += 1
        return collate([row | {"tokens": row["tokens"][: 10 * calls]} for row in rows])

    return cropping


@pytest.mark.parametrize("make", [closure, lambda: Hungry().__call__, lambda: partial(Hungry())])
def test_a_collator_that_counts_its_calls(make):
    model = language_model()
    state = simulate(tuning(model, text(97), SIZE, with_no_sync(3), collate_fn=make()), 1).state
    assert_matches(state, plainly(model, text(97), SIZE, collate=make()))


class Row:
    def __init__(self, row):
        self.tokens = torch.tensor(row["tokens"])


def test_the_audit_sees_the_real_values_of_rows_that_are_objects():
    def joining(rows):
        return collate([{"number": 0, "tokens": row.tokens.tolist()} for row in rows])

    def loss(model, batch):
        assert 0 <= batch["tokens"].min() <= batch["tokens"].max() < 11
        return counting(next_token)(model, batch)

    model, more = language_model(), {"loss": loss, "collate_fn": joining, "lengths": LENGTHS}
    assert_dealt(
        simulate(tuning(model, list(map(Row, ROWS)), SIZE, with_no_sync(3), **more), 2), model
    )


@with_and_without
@pytest.mark.parametrize("world", [1, 2])
def test_a_field_that_only_a_batch_with_a_rare_row_has(world, lengths):
    def optional(rows):
        rare = torch.tensor([row["number"] == 55 for row in rows])
        return collate(rows) | ({"rare": rare} if rare.any() else {})

    def loss(model, batch):
        extra = (pooled(model, batch)[:, 0] * batch["rare"]).mean() if "rare" in batch else 0
        return next_token(model, batch) + extra + pooled(model, batch).mean() * ("rare" in batch)

    model, more = language_model(), {"loss": loss, "collate_fn": optional, "lengths": lengths}
    state = simulate(tuning(model, ROWS, SIZE, with_no_sync(3), **more), world).state
    assert_matches(state, plainly(model, ROWS, SIZE, loss, optional))


def test_a_second_field_that_is_seldom_padded_and_whose_padding_is_read():
    def both(rows):
        return collate(rows) | {
            "other": collate([r | {"tokens": r["other"]} for r in rows])["tokens"]
        }

    def loss(model, batch):
        return next_token(model, batch) + model(batch["other"]).mean(1).square().mean()

    rows = [row | {"other": [3] * (2 + 2 * (row["number"] == 55))} for row in ROWS]
    model, more = language_model(), {"loss": loss, "collate_fn": both}
    state = simulate(tuning(model, rows, SIZE, with_no_sync(3), **more), 1).state
    assert_matches(state, plainly(model, rows, SIZE, loss, both))


def test_with_lengths_a_step_that_later_mixes_neighbours():
    def mixing(batch, step):
        if step >= 2 and len(batch["tokens"]) > 1:
            batch["tokens"][0::2, 0] = batch["tokens"][1::2, 0]
        return batch

    model = language_model()
    batches = [mixing(batch, n) for n, batch in enumerate(batches_of(ROWS, SIZE))]
    state = simulate(own(mixing, next_token, LENGTHS, model), 2).state
    assert_matches(state, plain(model, batches, next_token))


@pytest.mark.parametrize("world", [1, 2])
def test_a_collator_that_sorts_its_rows(world):
    def sorting(rows):
        return collate(sorted(rows, key=lambda row: -len(row["tokens"])))

    def loss(model, batch):
        return next_token(model, batch), {"seen": ddpfn.Gather(batch["number"])}

    step = tuning(
        language_model(), ROWS[:16], 8, with_no_sync(4 // world), loss=loss, collate_fn=sorting
    )
    expected = torch.cat([batch["number"] for batch in batches_of(ROWS[:16], 8, sorting)])
    assert simulate(step, world).metrics["seen"].equal(expected)


@pytest.mark.parametrize("world", [1, 2])
def test_a_slice_that_is_too_narrow_for_the_model(world):
    def loss(model, batch):
        batch["tokens"].unfold(1, 5, 1)
        return next_token(model, batch)

    rows = [row | {"tokens": row["tokens"] * 3} for row in ROWS[:32]]
    rows[26]["tokens"], model = [4, 5, 6], language_model()
    state = simulate(tuning(model, rows, 8, with_no_sync(8), loss=loss), world).state
    assert_matches(state, plainly(model, rows, 8, loss))


def test_no_more_slices_are_collated_once_the_deal_is_refused(tmp_path):
    def noting(rows):
        with (tmp_path / "calls").open("a") as file:
            print(min(row["number"] for row in rows), file=file)
        return collate(rows)

    loss = REFUSING["it reads the padding"]
    simulate(tuning(language_model(), ROWS, SIZE, with_no_sync(3), loss=loss, collate_fn=noting), 1)
    assert (tmp_path / "calls").read_text().split()[-4:] == ["24", "48", "72", "96"]
