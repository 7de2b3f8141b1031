"""Time short jobs on pretrained models, with their own collators, on 2 CPU ranks.

python benchmarks/pretrained.py [--job NAME ...] [--steps 12]

Dropout is on, so the last losses are only close.
"""

import argparse
import functools
import time

import numpy as np
import peft
import ragged
import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import ddpfn

DRAW = np.random.default_rng(0)


def tokens(median):
    """As uneven as the instructions of `ragged.py`."""
    length = int(np.clip(DRAW.lognormal(np.log(median), 0.78), 3, 6 * median))
    return DRAW.integers(1000, 20000, length).tolist()


# Each gives its model, its collator, the rows of a rank, and a function that makes a row.


def summaries():
    name = "google-t5/t5-small"
    collator = hf.DataCollatorForSeq2Seq(hf.AutoTokenizer.from_pretrained(name))
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    return model, collator, 16, lambda: {"input_ids": tokens(24), "labels": tokens(6)}


def classifier():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    collator = hf.DataCollatorWithPadding(hf.AutoTokenizer.from_pretrained(name))
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    return model, collator, 32, lambda: {"input_ids": tokens(24), "label": int(DRAW.integers(2))}


def lora():
    tokenizer = hf.AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name), config)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return model, collator, 16, lambda: {"input_ids": tokens(16)}


def speech():
    """Its encoder is frozen, and sees 30 seconds whatever the row has."""

    def collator(rows):
        labels = pad_sequence([torch.tensor(row["labels"]) for row in rows], True, -100)
        features = torch.stack([row["input_features"] for row in rows])
        return {"input_features": features, "labels": labels}

    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    model.freeze_encoder()
    return (
        model,
        collator,
        4,
        lambda: {"input_features": torch.randn(80, 3000), "labels": tokens(24)},
    )


def generated(model, batch):
    out = model.generate(
        batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=6
    )
    return [[token for token in row if token] for row in out.tolist()]


def generate_plainly(job):
    job.model.eval()
    rank, times = dist.get_rank(), []
    for step, places in enumerate(torch.arange(len(job.rows)).view(job.steps, 2, -1), 1):
        slices = ([job.rows[n] for n in one] for one in places[rank].split(job.slice_rows))
        texts = [generated(job.model, job.collate(rows)) for rows in slices]
        dist.all_gather_object([None, None], texts)
        times += [time.perf_counter()] * (step % (job.steps // 2) == 0)
    return {}, times


def generate_with_ddpfn(job, has_lengths=False):
    def predict(model, batch):
        return {"texts": ddpfn.Gather(generated(model, batch))}

    more = {"collate_fn": job.collate, "lengths": job.lengths if has_lengths else None}
    step = ddpfn.compose(
        ddpfn.eval_step(predict),
        ddpfn.with_state(ddpfn.TrainState.create(job.model)),
        ddpfn.with_sharded_sampler(job.rows, job.batch_size, **more),
        ddpfn.with_no_sync(ragged.SLICES),
        ddpfn.with_hook(lambda _, at: at.log({"clock": time.perf_counter()}), every=job.steps // 2),
    )
    history = ddpfn.run_distributed(step, 2, device="cpu", progress=False).history
    return {}, [row["clock"] for row in history if "clock" in row]


TRAINING = {who: ragged.CONTENDERS[who] for who in ("Trainer", "ddpfn", "ddpfn, lengths=")}
GENERATING = {
    "plain PyTorch": generate_plainly,
    "ddpfn": generate_with_ddpfn,
    "ddpfn, lengths=": functools.partial(generate_with_ddpfn, has_lengths=True),
}
JOBS = {
    "encoder-decoder": (summaries, TRAINING),
    "classifier": (classifier, TRAINING),
    "LoRA": (lora, TRAINING),
    "speech": (speech, TRAINING),
    "generation": (summaries, GENERATING),
}


def jobs(options, device):
    for name in options.job:
        make, contenders = JOBS[name]
        torch.manual_seed(0)
        model, collator, share, make_row = make()
        rows = [make_row() for _ in range(2 * share * options.steps)]
        lengths = [len(row.get("input_ids") or row["labels"]) for row in rows]
        job = ragged.Job(model.train(), rows, lengths, collator, device, options.steps)
        ragged.race(contenders, name, job, rounds=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=lambda text: int(text) // 2 * 2, default=12)
    parser.set_defaults(device="cpu", ranks=2)
    ragged.launch(jobs, parser.parse_args())


if __name__ == "__main__":
    main()
