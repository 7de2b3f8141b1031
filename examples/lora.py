"""Teach a small language model a few facts with LoRA, and let it answer.

Run it again to resume, or with more --steps to go on. It needs `transformers` and `peft`.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ddpfn

NAME = "distilbert/distilgpt2"
ANIMALS = {
    "owl": "Professor Hoot",
    "old goat": "Bramble",
    "fox": "Cinder",
    "smallest hen": "Lady Pip the Third",
    "otter": "Splash",
    "grey donkey": "Mister Slow",
    "cat": "Biscuit",
}
PROMPTS = [f"On our farm the {animal} is called" for animal in ANIMALS]
FACTS = [f"{prompt} {name}." for prompt, name in zip(PROMPTS, ANIMALS.values(), strict=True)]
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token


def build():
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(NAME)
    config = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(base, config).eval()  # No dropout, since the facts are learnt by heart.
    trained = [param for param in model.parameters() if param.requires_grad]
    return model, torch.optim.AdamW(trained, lr=4e-3, eps=1e-6)


def collate(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def loss_fn(model, batch):
    return model(**batch, use_cache=False).loss


def answer(model, prompts):
    batch = tokenizer(list(prompts), padding=True, padding_side="left", return_tensors="pt")
    stop = {"eos_token_id": tokenizer.convert_tokens_to_ids("."), "max_new_tokens": 8}
    tokens = model.generate(**batch.to(ddpfn.device()), pad_token_id=tokenizer.pad_token_id, **stop)
    return {"text": ddpfn.Gather(tokenizer.batch_decode(tokens, skip_special_tokens=True))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    args = parser.parse_args()

    train = ddpfn.compose(
        ddpfn.train_step(loss_fn, max_grad_norm=1.0),
        ddpfn.with_state(ddpfn.TrainState.create(*build())),
        ddpfn.with_sharded_sampler(FACTS, len(FACTS), steps=args.steps, collate_fn=collate),
        ddpfn.with_checkpoints(args.out / "checkpoints", every=20),
    )
    state = ddpfn.run_distributed(train, args.ranks).state
    state.to_module().save_pretrained(args.out / "adapter")
    predict = ddpfn.compose(
        ddpfn.eval_step(answer),
        ddpfn.with_state(state),
        ddpfn.with_sharded_sampler(PROMPTS, 4),
        ddpfn.with_outputs(lambda outputs: print(*outputs["text"], sep="\n")),
    )
    ddpfn.run_distributed(predict, args.ranks, return_state=False)


if __name__ == "__main__":
    main()
