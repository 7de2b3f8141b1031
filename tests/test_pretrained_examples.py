"""The examples on real pretrained models, against plain PyTorch."""

import functools
import runpy

import pytest
import torch
from support import ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
STRICT = "-W", "error:The loss of"


def trained(model, optimizer, loss, steps, clip=None):
    start, losses = flat(model), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss(model))
        losses[-1].backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return start, [value.item() for value in losses]


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def assert_same_training(got, expected, start):
    """In float32, to a thousandth of how far the weights have moved."""
    assert (flat(got) - flat(expected)).norm() < 1e-3 * (flat(expected) - start).norm()


@pytest.mark.parametrize("ranks", [1, 3])
def test_lora_resumes_and_then_generates(ranks, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    path = ROOT / "examples/lora.py"
    made = runpy.run_path(str(path))
    for steps in (3, 8):
        printed = python(*STRICT, path, f"--ranks={ranks}", f"--steps={steps}", cwd=tmp_path)
    (model, optimizer), tokenizer = made["build"](), made["tokenizer"]
    batch = made["collate"](made["FACTS"])
    start, _ = trained(model, optimizer, lambda model: model(**batch).loss, 8, clip=1.0)
    base = AutoModelForCausalLM.from_pretrained(made["NAME"])
    assert_same_training(PeftModel.from_pretrained(base, tmp_path / "lora/adapter"), model, start)
    stop = {"eos_token_id": tokenizer.convert_tokens_to_ids("."), "max_new_tokens": 8}
    alone = (model.generate(**tokenizer(p, return_tensors="pt"), **stop) for p in made["PROMPTS"])
    assert printed == "".join(f"{tokenizer.decode(tokens[0])}\n" for tokens in alone)
    saved = (tmp_path / "lora/checkpoints/step-00000008").iterdir()
    assert sum(file.stat().st_size for file in saved) < 2 << 20


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_contrastive_batch_in_slices(ranks, tmp_path):
    from transformers import AutoModel

    path = ROOT / "examples/contrastive.py"
    made = runpy.run_path(str(path))
    printed = python(*STRICT, path, f"--ranks={ranks}", "--steps=3", cwd=tmp_path)
    model, optimizer = made["build"]()
    loss = functools.partial(
        made["loss_fn"], batch=made["collate"](made["PAIRS"]), join=lambda x: x
    )
    start, losses = trained(model, optimizer, loss, 3)
    assert list(map(float, printed.splitlines()[0].split()[1:])) == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0]
    got = AutoModel.from_pretrained(tmp_path / "embedder", add_pooling_layer=False)
    assert_same_training(got, model, start)
