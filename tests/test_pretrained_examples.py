"""The examples on real pretrained models, against plain PyTorch."""

import functools
import re
import runpy
from pydoc_data.topics import topics

import pytest
import torch
from support import ROOT, python, script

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


#: It runs the example as it is, with one mishap.
MISHAPS = """
    import os, runpy, signal, sys, ddpfn
    from support import ROOT

    mishap, caller = sys.argv.pop(1), os.getpid()
    run_distributed, eval_step = ddpfn.run_distributed, ddpfn.eval_step

    def press_ctrl_c(state, moment):
        if moment.step == 2 and ddpfn.rank() == 0:
            os.kill(caller, signal.SIGINT)

    if mishap == "Ctrl-C":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressing = ddpfn.with_hook(press_ctrl_c, every=1)
        ddpfn.run_distributed = lambda step, ranks: run_distributed(pressing(step), ranks)
    if mishap == "typo":
        ddpfn.eval_step = lambda fn: eval_step(lambda model, batch: fn(model, batch).itme())
    try:
        runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"), run_name="__main__")
    except (KeyboardInterrupt, AttributeError) as error:
        print(type(error).__name__)
"""


@pytest.mark.timeout(900)
def test_a_fine_tune_survives_ctrl_c_and_a_bug_in_its_validation(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def go(mishap, ranks):
        options = text, "--model=start", "--epochs=2", "--length=48", f"--ranks={ranks}"
        printed = python(*STRICT, script(tmp_path, MISHAPS), mishap, *options, cwd=tmp_path)
        [newest] = tmp_path.glob("finetuned/checkpoints-*/step-*")
        return printed, int(newest.name.removeprefix("step-"))

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "start")
    made = runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"))
    (text := tmp_path / "text.txt").write_text(topics["with"], encoding="utf-8")
    rows = made["windows"](made["read_paragraphs"](text, "utf-8"), tokenizer, 48)
    rows, held_out = rows[: -(len(rows) // 10)], made["pad"](rows[-(len(rows) // 10) :])
    steps = -(-len(rows) // 8)

    printed, step = go("Ctrl-C", 2)
    assert printed == "KeyboardInterrupt\n" and 2 <= step < steps
    assert go("typo", 2) == ("AttributeError\n", steps)
    printed, step = go("none", 3)

    start, optimizer = flat(model), torch.optim.AdamW(model.parameters(), lr=5e-5)
    for epoch, line in enumerate(re.findall(r"(?m)^Epoch.*", printed)):
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(epoch))
        batches = [made["pad"]([rows[n] for n in part]) for part in order.split(8)]
        left = iter(batches)
        _, losses = trained(model, optimizer, lambda m: made["loss_fn"](m, next(left)), steps, 1.0)  # noqa: B023
        counts = [(batch[:, 1:] != -100).sum().item() for batch in batches]
        mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        expected = [epoch + 1, mean, made["loss_fn"](model, held_out).item()]
        assert list(map(float, re.findall(r"[\d.]+", line))) == pytest.approx(expected, abs=2e-4)
    assert (epoch, step) == (1, 2 * steps)
    assert_same_training(AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned"), model, start)
