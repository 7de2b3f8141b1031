"""Batch samplers, and collating before the cut."""

import random

import pytest
import torch
from support import assert_matches, close, mlp, plain, rows, run, training
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import ddpfn
from ddpfn.testing import simulate

DATA = rows(23)


class Buckets:
    """Batches of 1 to 6 rows, whose order and number change with the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        draw = random.Random(self.epoch)
        order = draw.sample(range(23), 23)
        while order:
            size = draw.randint(1, 6)
            yield torch.tensor(order[:size])
            order = order[size:]


def seen(world, dataset=range(23), runner=simulate, **options):
    def step(state, batch):
        return state, {"rows": ddpfn.Gather([ddpfn.all_gather(batch).tolist()][ddpfn.rank() :])}

    result = runner(ddpfn.compose(step, ddpfn.with_sharded_sampler(dataset, **options)), world)
    return [batch for epoch in result.epochs for batch in epoch["rows"]]


def test_a_batch_sampler_trains_as_in_one_process_and_resumes_at_another_size(tmp_path):
    batches, sampler, model = [], Buckets(), mlp()
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches += DataLoader(DATA, batch_sampler=sampler)
    saving = ddpfn.with_checkpoints(tmp_path, every=2), ddpfn.with_no_sync(2)
    for steps, world, workers in (3, 4, 0), (9, 2, 1), (None, 3, 0):
        options = {"batch_sampler": Buckets(), "num_workers": workers, "epochs": 2, "steps": steps}
        state = run(training(model, DATA, None, *saving, **options), world).state
        assert_matches(state, plain(model, batches[:steps]))


def test_a_random_batch_sampler_is_the_same_at_any_size():
    sampler = BatchSampler(RandomSampler(range(23)), 5, drop_last=False)
    one, three = (seen(world, batch_sampler=sampler, epochs=2) for world in (1, 3))
    assert one == three and one[:5] != one[5:]
    assert sorted(row for batch in one[5:] for row in batch) == list(range(23))


def test_a_list_of_batches_and_an_endless_sampler():
    class Endless:
        def __iter__(self):
            while True:
                yield [3, 1]

    assert seen(3, batch_sampler=[[4], [], (2, 2, 0, 1)]) == [[4], [2, 2, 0, 1]]
    assert seen(3, batch_sampler=Endless(), steps=2) == [[3, 1]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a batch_size, or a batch_sampler"),
        ({"batch_sampler": [[0]], "batch_size": 1}, "Leave out batch_size"),
        ({"batch_sampler": [[0]], "shuffle": True}, "Leave out batch_size, shuffle"),
        ({"batch_sampler": iter([[0]])}, "afresh in each epoch"),
        ({"batch_sampler": []}, "is empty"),
        ({"batch_sampler": range(3)}, "Pass it as sampler="),
        (
            {"batch_sampler": BatchSampler(DistributedSampler(DATA, 2, 0), 2, False)},
            "sharded twice",
        ),
    ],
)
def test_a_bad_batch_sampler_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        seen(1, **options)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(23))


@pytest.mark.parametrize("dataset", [range(23), Stream()], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    "collate",
    [
        lambda ids: torch.tensor(ids) + torch.rand(len(ids)) + random.random(),
        lambda ids: torch.tensor(ids + ids[::-1]),
        lambda ids: torch.tensor([sum(ids)]),
    ],
    ids=["random", "more rows", "fewer rows"],
)
def test_collating_first_gives_one_processs_batches(dataset, collate):
    options = {"batch_size": 7, "collate_fn": collate}
    assert seen(3, dataset, collate_first=True, **options) == seen(1, dataset, **options)


def test_hugging_faces_masking_collator(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    texts = [tokenizer(" ".join("abcdefghij"[: 3 + n % 7])) for n in range(14)]
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
    small = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **small)
    model, batches = transformers.BertForMaskedLM(config).double().eval(), []

    def loss(model, batch):
        return model(**batch).loss

    def noting(rows):
        batches.append(masking(rows))
        return batches[-1]

    simulate(training(model, texts, 6, loss=loss, collate_fn=noting), 1)
    step = training(model, texts, 6, loss=loss, collate_fn=masking, collate_first=True)
    close(simulate(step, 3).state.params, dict(plain(model, batches, loss).named_parameters()))
