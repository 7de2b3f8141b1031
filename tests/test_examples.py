"""Every example runs, and shows what it claims to."""

import copy
import math
import re
import runpy
import sys
import unicodedata

import pytest
import torch
from support import ROOT, assert_matches, batches_of, close, run
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, StackDataset

import ddpfn

EXAMPLES = ROOT / "examples"
TEXT = """The tide came in at dawn, and the boats rose with it.
Nobody at the café had slept.

By noon the nets were dry.

A gull took the last sardine, then sat on the mast to think it over.
"""


@pytest.fixture
def example(capsys, monkeypatch, tmp_path):
    """Runs one, and returns its variables and the numbers that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = re.sub(r"(?m)^\[.*", "", capsys.readouterr().out)  # Less DeepSpeed's log lines.
        numbers = re.findall(r"\d+\.?\d*(?:e[-+]\d+)?", printed)
        return variables, list(map(float, numbers))

    return run


def test_digits(example):
    accuracy, distance = example("digits.py")[1]
    assert accuracy > 93 and distance < 1e-9


@pytest.mark.slow
def test_gan(example):
    variables, [distance] = example("gan.py")
    assert distance < 0.5 < variables["CENTRE"].norm()
    gan, adam = variables["gan"].double(), variables["adam"]
    data = StackDataset(**{k: v[:45].double() for k, v in variables["data"].datasets.items()})
    feed = (
        ddpfn.with_state(ddpfn.TrainState.create(gan, adam(gan))),
        ddpfn.with_sharded_sampler(data, 10),
    )
    optimizers = {part: adam(gan) for part in ("critic", "generator")}
    for batch in DataLoader(data, 10):
        for part, optimizer in optimizers.items():
            gan.zero_grad()
            variables[f"{part}_loss"](gan, batch).backward(inputs=list(gan[part].parameters()))
            optimizer.step()
    for world in (1, 3):
        assert_matches(run(ddpfn.compose(variables["step"], *feed), world).state, gan)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("ranks", [1, 3])
def test_nanogpt_loop_resumes_and_matches_its_original(example, float64, ranks):
    example("nanogpt_loop.py", "--ranks=2", "--stop=25")
    made, printed = example("nanogpt_loop.py", f"--ranks={ranks}", "--stop=40")
    assert printed[::2] == [30, 40]
    torch.manual_seed(0)
    optimizers = made["optimizers"](model := made["GPT"]())
    order = DistributedSampler(made["windows"], 1, 0)
    for step, batch in zip(range(40), DataLoader(made["windows"], 20, sampler=order), strict=False):
        model.zero_grad()
        (loss := made["loss_fn"](model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = made["rate"](step)
            optimizer.step()
    # The bias of the keys has a gradient of mere rounding, which Adam scales up.
    assert_matches(made["state"], model, 1e-7)
    assert printed[-1] == pytest.approx(loss.item(), abs=1e-3) and loss < math.log(128) / 2


@pytest.mark.parametrize("ranks", [1, 3])
def test_policy_gradient_matches_its_original(example, float64, ranks):
    made, [first, last] = example("policy_gradient.py", f"--ranks={ranks}")
    model, optimizers = made["agent"]()
    for number in range(made["ROUNDS"]):
        batch = made["play"](model, number, slice(None))
        for _ in range(made["UPDATES"]):
            model.zero_grad()
            made["loss_fn"](model, batch)[0].backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_matches(made["state"], model)
    assert last < first / 2


@pytest.mark.parametrize("ranks", [1, 3])
def test_momentum_teacher_matches_its_original(example, float64, ranks):
    made, [first, last] = example("momentum_teacher.py", f"--ranks={ranks}")
    student, criterion = made["student"], made["DinoLoss"]()
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=0.01)
    for one, other in batches_of(made["views"], 50, epochs=4):
        optimizer.zero_grad()
        criterion(student(one), teacher(other)).backward()
        optimizer.step()
        for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
            old.lerp_(new.detach(), 0.1)
    assert_matches(made["state"], student)
    close(made["teacher"].state_dict(), teacher.state_dict())
    close(made["criterion"].centre, criterion.centre)
    assert last < first


def test_per_sample_gradients(example):
    made, losses = example("per_sample_gradients.py")
    assert losses[-1] < losses[0]
    model, (x, y) = made["model"], batches_of(made["data"], 5)[0]
    start = {name: value.clone() for name, value in model.state_dict().items()}
    expected = {name: value.clone() for name, value in start.items()}
    for row in range(5):
        model.zero_grad()
        F.cross_entropy(model(x[row]), y[row]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), made["MAX_NORM"])
        for name, param in model.named_parameters():
            expected[name] -= made["LR"] * param.grad / 5
    data = ddpfn.with_sharded_sampler(torch.utils.data.TensorDataset(x, y), 5)
    step = ddpfn.compose(made["step"], ddpfn.with_state(start), data)
    close(ddpfn.testing.simulate(step, 7).state, expected, 1e-6)


def test_custom_wrapper(example):
    assert example("custom_wrapper.py")[1][0] < 0.01


def test_patch_queue(example):
    numbers = example("patch_queue.py")[1]
    assert numbers[::2] == [30] * 3 and numbers[-1] < numbers[1]


def test_ema(example):
    last, averaged = example("ema.py")[1]
    assert averaged < last / 2


@pytest.mark.slow
def test_finetuning_resumes_and_saves_a_model_with_the_reported_loss(example, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    first = example("finetune_gpt2.py", path, "--ranks=2")[1]
    both = example("finetune_gpt2.py", path, "--ranks=1", "--epochs=2")[1]
    # Dropout differs by world size, so a run that began again would not repeat the first epoch.
    assert len(both) == 6 and both[:3] == first
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "finetuned")
    end = tokenizer.eos_token
    ids = tokenizer(end + TEXT.splitlines()[-1] + end, return_tensors="pt").input_ids
    assert model(ids, labels=ids).loss.item() == pytest.approx(both[-1], abs=2e-4)


@pytest.fixture(scope="module")
def read():
    return runpy.run_path(str(EXAMPLES / "finetune_gpt2.py"))["read_paragraphs"]


VARIANTS = {
    "plain": TEXT,
    "byte order mark": "\ufeff" + TEXT,
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "no last newline": TEXT.strip(),
    "spaces and blank lines": "\n \n" + TEXT.replace("\n\n", "\n\n\n").replace("\n", " \t\n"),
    "no-break spaces": TEXT.replace(" ", "\xa0"),
    "decomposed accents": unicodedata.normalize("NFD", TEXT),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_ordinary_text_file_reads_like_a_clean_one(read, tmp_path, variant):
    (path := tmp_path / "text.txt").write_bytes(VARIANTS[variant].encode())
    assert read(path, "utf-8-sig") == TEXT.strip().split("\n\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(read, tmp_path, encoding):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding=encoding)
    with pytest.raises(SystemExit, match="--encoding"):
        read(path, "utf-8-sig")
    assert read(path, encoding) == TEXT.strip().split("\n\n")
