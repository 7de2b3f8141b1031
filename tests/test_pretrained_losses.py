"""Pretrained models with their own losses, unchanged: exact, and with no false alarm."""

import pytest
import torch
from support import plain, run, training
from torch.utils.data import DataLoader

import ddpfn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("error::ddpfn.SplitWarning", "error::UserWarning:ddpfn"),
]
TEXTS = [f"The answer is {n}{', or so they say' * (n * 7 % 4)}." for n in range(14)]


def gentle(params):
    return torch.optim.SGD(params, lr=1e-3)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.parametrize(("world", "micro"), [(2, 1), (3, 2)])
def test_multiple_negatives_ranking_loss(world, micro, capsys):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def collate(pairs):
        return [dict(encoder.preprocess(list(texts))) for texts in zip(*pairs, strict=True)]

    def loss(model, batch):
        return model(batch, None)

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model = MultipleNegativesRankingLoss(encoder).eval()
    pairs = [(f"What is number {n}?", text) for n, text in enumerate(TEXTS)]
    expected = plain(model, DataLoader(pairs, 6, collate_fn=collate), loss, gentle)
    options = {"loss": loss, "optimizer": gentle, "collate_fn": collate}
    step = training(model, pairs, 6, ddpfn.with_no_sync(micro), **options)
    got, wanted = (
        flat(run(step, world, progress=True).state.params.values()),
        flat(expected.parameters()),
    )
    assert (got - wanted).norm() < 1e-3 * (wanted - flat(model.parameters())).norm()
    assert "split only the calls of model" in capsys.readouterr().err


def texts(hf, name, kind, labels):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(rows):
        batch = dict(tokenizer(list(rows), padding=True, return_tensors="pt"))
        if labels == "classes":
            return batch | {"labels": torch.tensor([len(row) % 2 for row in rows])}
        return batch | {
            "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        }

    return getattr(hf, f"AutoModelFor{kind}").from_pretrained(name), TEXTS, collate


def sounds(hf, name, kind, key, shape):
    rows = [{key: torch.randn(shape), "labels": torch.randint(5, 25, [6])} for _ in range(10)]
    for number, row in enumerate(rows):
        row["labels"][2 + number % 4 :] = -100
    model = getattr(hf, kind).from_pretrained(name)
    if hasattr(model, "wav2vec2"):  # The published file lacks it, and it is left unset.
        model.wav2vec2.masked_spec_embed.data.uniform_()
    return model, rows, None


def pictures(hf, name):
    rows = [{"pixel_values": torch.randn(3, 224, 224), "labels": n % 2} for n in range(10)]
    return hf.AutoModelForImageClassification.from_pretrained(name), rows, None


MODELS = {
    "distilgpt2": lambda hf: texts(hf, "distilbert/distilgpt2", "CausalLM", "tokens"),
    "t5": lambda hf: texts(hf, "google-t5/t5-small", "Seq2SeqLM", "tokens"),
    "distilbert": lambda hf: texts(
        hf, "distilbert/distilbert-base-uncased", "SequenceClassification", "classes"
    ),
    "whisper": lambda hf: sounds(
        hf, "openai/whisper-tiny", "WhisperForConditionalGeneration", "input_features", (80, 3000)
    ),
    "wav2vec2": lambda hf: sounds(
        hf, "facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", "input_values", (12_000,)
    ),
    "dinov2": lambda hf: pictures(hf, "facebook/dinov2-small"),
    "resnet": lambda hf: pictures(hf, "microsoft/resnet-50"),
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_no_alarm_in_training_mode(name, precision, tmp_path, capsys):
    import transformers

    def loss(model, batch):
        batch = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in batch.items()}
        out = model(**batch)
        seen.append(out.loss.item())
        return out.loss

    model, rows, collate = MODELS[name](transformers)
    model, seen = model.train().to(torch.bfloat16 if precision == "bfloat16" else torch.float32), []
    more = [ddpfn.with_checkpoints(tmp_path, every=9)]
    more += [ddpfn.with_autocast()] * (precision == "autocast")
    more += [ddpfn.with_no_sync(2)] * (name in ("distilgpt2", "whisper"))
    options = {"loss": loss, "optimizer": gentle, "collate_fn": collate}
    for steps in (2, 3):
        step = training(model, rows, 5, *more, steps=steps, **options)
        assert run(step, 2, progress=True).state.step == steps
    assert "So every rank" not in capsys.readouterr().err
