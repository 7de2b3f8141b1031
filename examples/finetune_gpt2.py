"""Fine-tune distilgpt2 on a text file. Run it again to resume, or with more --epochs to go on.

Ctrl-C or an error saves the last whole step first. It needs the `transformers` package, and
downloads the model once.
"""

import argparse
import re
import sys
import unicodedata
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ddpfn

PADDING = -100


def read_paragraphs(path, encoding):
    """Paragraphs end at blank lines. Spaces at the ends of lines make no difference."""
    try:
        text = path.read_text(encoding) if path else topics["with"] + topics["try"]
        if "\0" in text:
            raise UnicodeError("it has NUL characters")
    except UnicodeError as error:
        sys.exit(f"{path} is not {encoding} text ({error}). Name its --encoding, such as cp1252.")
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    lines = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").splitlines()
    parts = re.split(r"\n{2,}", "\n".join(line.rstrip() for line in lines))
    return [part.strip() for part in parts if part.strip()]


def windows(paragraphs, tokenizer, length):
    """Rows of tokens. They overlap by one, so that each token is predicted exactly once."""
    end = [tokenizer.eos_token_id]
    # A marker such as <|endoftext|> in the file is text like any other.
    encoded = tokenizer(paragraphs, split_special_tokens=True, verbose=False).input_ids
    return [
        torch.tensor(tokens[start : start + length + 1])
        for tokens in (end + ids + end for ids in encoded)
        for start in range(0, len(tokens) - 1, length)
    ]


def pad(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def loss_fn(model, tokens):
    # Padding is on the right, where causal attention never looks.
    return model(tokens.clamp(min=0), labels=tokens, use_cache=False).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="by default, some of Python's own help")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", type=Path, default="finetuned")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    args = parser.parse_args()

    paragraphs = read_paragraphs(args.file, args.encoding)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = windows(paragraphs, tokenizer, args.length) if paragraphs else []
    if len(rows) < 2:
        sys.exit(f"{args.file} is too short to hold some out. Give two paragraphs or more.")
    held = max(1, len(rows) // 10)
    model = AutoModelForCausalLM.from_pretrained(args.model).train()  # It comes in eval mode.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    # Another text must not resume this one's run.
    saved = args.out / f"checkpoints-{zlib.crc32(repr(paragraphs).encode()):08x}"

    validate = ddpfn.compose(
        ddpfn.eval_step(loss_fn), ddpfn.with_sharded_sampler(rows[-held:], 8, collate_fn=pad)
    )
    train = ddpfn.compose(
        ddpfn.train_step(loss_fn, max_grad_norm=1.0),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
        ddpfn.with_sharded_sampler(
            rows[:-held], 8, epochs=args.epochs, shuffle=True, collate_fn=pad
        ),
        ddpfn.with_no_sync(2),
        ddpfn.with_validation(validate),
        ddpfn.with_checkpoints(saved, every=200, keep=1),
    )
    result = ddpfn.run_distributed(train, args.ranks)
    for number, epoch in enumerate(result.epochs, 1):
        print(f"Epoch {number}: loss {epoch['loss']:.4f}, held out {epoch['val_loss']:.4f}")
    result.state.to_module().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
