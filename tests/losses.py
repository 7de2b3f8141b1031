"""Losses as people write them for one process, on a small model and ragged rows."""

import torch
from support import F64
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset

CLASSES = 5
WEIGHTS = torch.tensor([0.2, 1, 3, 0.5, 2], dtype=F64)


def network(*middle):
    layers = nn.Embedding(7, 4), nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, CLASSES)
    return nn.Sequential(*layers).to(F64)


def ragged(lengths=(6, 1, 0, 4, 2, 6, 3, 0, 0, 5, 1, 2, 6, 4)):
    generator, count = torch.Generator().manual_seed(0), len(lengths)
    mask = torch.arange(6) < torch.tensor(lengths)[:, None]
    labels = torch.randint(CLASSES, (count, 6), generator=generator)
    return StackDataset(
        x=torch.randint(7, (count, 6), generator=generator),
        y=labels.masked_fill(~mask, -100),
        label=labels[:, 0],
        mask=mask,
        target=torch.rand(count, 6, CLASSES, dtype=F64, generator=generator),
    )


def flat(out, b):
    return out.flatten(0, 1), b["y"].flatten()


def errors(out, b):
    return (out - b["target"]).square().mean(-1)


def in_place(m, out, b):
    loss = F.cross_entropy(*flat(out, b))
    loss *= 0.5
    loss += (errors(out, b) * b["mask"]).sum() / (b["mask"].sum() * 2)
    loss /= 3
    return loss


def optional(m, out, b):
    loss, rare = 0, b["label"] == 2
    if rare.any():
        loss = F.mse_loss(out[rare], b["target"][rare])
    return loss + F.mse_loss(out, b["target"] / 2)


def guarded(m, out, b):
    if not b["mask"].any():
        return out.sum() * 0
    return errors(out, b)[b["mask"]].mean()


def skipping(m, out, b):
    means = [
        e[kept].mean() for e, kept in zip(errors(out, b), b["mask"], strict=True) if kept.any()
    ]
    return torch.stack(means).mean() if means else out.sum() * 0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(m, out, b):
    loss = errors(out, b).mean() + out.square().mean()
    if loss.requires_grad:
        loss.register_hook(lambda grad: grad * 3)
    with torch.no_grad():
        fixed = F.cross_entropy(*flat(out, b)) * 2
    return loss + fixed


def signs(b):
    return b["label"] % 2 * 2.0 - 1


#: From the model, its output and the batch.
EXACT = {
    "ignore_index": lambda m, out, b: F.cross_entropy(*flat(out, b)),
    "class weights": lambda m, out, b: F.cross_entropy(out[:, 0], b["label"], WEIGHTS),
    "smoothing": lambda m, out, b: F.cross_entropy(*flat(out, b), WEIGHTS, label_smoothing=0.1),
    "a module, in 2-D": lambda m, out, b: nn.CrossEntropyLoss(ignore_index=0)(
        out.transpose(1, 2), b["y"].clamp(min=0)
    ),
    "nll": lambda m, out, b: F.nll_loss(*flat(out.log_softmax(-1), b), WEIGHTS),
    "soft targets": lambda m, out, b: F.cross_entropy(out[:, 0], b["target"][:, 0], WEIGHTS),
    "bce of selected": lambda m, out, b: F.binary_cross_entropy_with_logits(
        out[b["mask"]], b["target"][b["mask"]], pos_weight=WEIGHTS
    ),
    "batchmean": lambda m, out, b: F.kl_div(
        out[b["mask"]].log_softmax(-1), b["target"][b["mask"]], reduction="batchmean"
    ),
    "weighted mse": lambda m, out, b: F.mse_loss(out, b["target"], weight=b["target"] ** 4),
    "huber and l1": lambda m, out, b: F.huber_loss(out, b["target"]) + F.l1_loss(out, b["target"]),
    "cosine": lambda m, out, b: F.cosine_embedding_loss(out[:, 0], out[:, 1], signs(b)),
    "triplet": lambda m, out, b: F.triplet_margin_loss(out[:, 0], out[:, 1], out[:, 2]),
    "ctc": lambda m, out, b: F.ctc_loss(
        out.log_softmax(-1).transpose(0, 1),
        b["x"][:, :3] % 4 + 1,
        torch.full([len(out)], 6),
        b["mask"].sum(1) % 3 + 1,
    ),
    "masked mean": lambda m, out, b: (errors(out, b) * b["mask"]).sum() / b["mask"].sum(),
    "clamped count": lambda m, out, b: (
        (errors(out, b) * b["mask"]).sum() / b["mask"].sum().clamp(min=1)
    ),
    "count + 0.5": lambda m, out, b: (errors(out, b) * b["mask"]).sum() / (b["mask"].sum() + 0.5),
    "max(count, 1)": lambda m, out, b: (errors(out, b) * b["mask"]).sum() / max(1, b["mask"].sum()),
    "count.item()": lambda m, out, b: (
        (errors(out, b) * b["mask"]).sum() / max(b["mask"].sum().item(), 1)
    ),
    "all rows over few": lambda m, out, b: errors(out, b).sum() / b["mask"].sum().clamp(min=1),
    "max(len, 1)": lambda m, out, b: (e := errors(out, b)[b["mask"]]).sum() / max(len(e), 1),
    "mean over a padded mean": lambda m, out, b: (
        (errors(out, b) * b["mask"]).mean() / (b["mask"].double().mean() + 0.01)
    ),
    "mean over a clamped mean": lambda m, out, b: (
        (errors(out, b) * b["mask"]).mean() / b["mask"].double().mean().clamp(min=0.4)
    ),
    "ratio of means": lambda m, out, b: (
        (errors(out, b) * b["mask"]).mean() / b["mask"].double().mean()
    ),
    "selected": lambda m, out, b: errors(out, b)[b["mask"]].mean(),
    "reduction=sum": lambda m, out, b: F.cross_entropy(*flat(out, b), reduction="sum") * 0.1,
    "sum / constant": lambda m, out, b: errors(out, b).sum() / 20,
    "sum / 2 / len": lambda m, out, b: errors(out, b).sum() / 2 / len(out),
    "mean * len": lambda m, out, b: errors(out, b).mean() * len(out) / 8,
    "time first": lambda m, out, b: errors(out, b).T.mean(),
    "sum of means": lambda m, out, b: errors(out, b).mean(0).sum(),
    "per-row means": lambda m, out, b: (
        (errors(out, b) * b["mask"]).sum(1) / b["mask"].sum(1).clamp(min=1)
    ).mean(),
    "a loop over rows": lambda m, out, b: sum(row.square().mean() for row in out) / len(out),
    "a stack of rows": lambda m, out, b: torch.stack([row.square().sum() for row in out]).mean(),
    "a stack of terms": lambda m, out, b: torch.stack(
        [F.cross_entropy(*flat(out * n, b), ignore_index=-100) for n in (1, 2)] + [out.mean()]
    ).mean(),
    "temperature": lambda m, out, b: F.cross_entropy(*flat(out / 0.7, b)) / torch.tensor(0.49),
    "learnt weight": lambda m, out, b: (
        F.cross_entropy(*flat(out, b)) * (-m[-1].bias[0]).exp() + m[-1].bias[0]
    ),
    "a weight times a mean": lambda m, out, b: (
        b["target"][b["mask"]].mean() * m[1].bias[0] + out.mean()
    ),
    "L2": lambda m, out, b: 0.01 * sum(p.square().sum() for p in m.parameters()),
    "norms": lambda m, out, b: (
        0.01 * sum(p.norm() for p in m.parameters()) + m[1].bias.abs().mean()
    ),
    "custom function": lambda m, out, b: Reversed.apply(errors(out, b).mean()),
    "hook and no_grad": hooked,
    "in place": in_place,
    "optional": optional,
    "nan_to_num": lambda m, out, b: F.cross_entropy(*flat(out, b)).nan_to_num(),
    "where": lambda m, out, b: torch.where(
        b["mask"].any(), (errors(out, b) * b["mask"]).sum() / b["mask"].sum(), 0.0
    ),
    "a cap that is not reached": lambda m, out, b: F.cross_entropy(*flat(out, b)).clamp(max=1e4),
    "torch.max(count, 1)": lambda m, out, b: (
        errors(out, b).sum() / torch.max(b["mask"].sum(), torch.tensor(1))
    ),
    "two over max(count, 1)": lambda m, out, b: (
        errors(out, b).sum() / max(b["mask"].sum(), 1)
        + out.square().sum() / max(b["mask"].sum(), 1)
        + out.abs().sum() / len(out)
    ),
    "chunks": lambda m, out, b: (
        sum(
            F.cross_entropy(*chunk, reduction="sum")
            for chunk in zip(*(part.split(8) for part in flat(out, b)), strict=True)
        )
        / b["mask"].sum()
    ),
    "a loop that skips rows": skipping,
    "a hinge on each row": lambda m, out, b: (
        sum(F.relu(row.mean() - 0.4) for row in errors(out, b)) / len(out)
    ),
    "guarded": guarded,
}


def dice(m, out, b):
    p, t = out.sigmoid(), b["target"] * b["mask"][..., None]
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


def whitened(m, out, b):
    reward = b["target"][:, 0, 0]
    advantage = (reward - reward.mean()) / (reward.std(correction=0) + 0.1)
    return -(advantage * out[:, 0].log_softmax(-1)[:, 0]).mean()


def same_value(m, out, b):
    """Its value is that of a plain mean, and only its gradient looks across rows."""
    centred = out * out.detach().mean(0)
    return (out.square() + centred - centred.detach()).mean()


def hard_triplets(m, out, b):
    distances, same = (
        (out[:, 0, None] - out[:, 1]).square().sum(-1),
        b["label"][:, None] == b["label"],
    )
    farthest, nearest = (distances * same).amax(1), (distances + 9 * same).amin(1)
    return F.relu(farthest - nearest + 9).mean()


def ranking(m, out, b):
    score, wanted = out.mean((1, 2)), b["target"][:, 0, 0]
    return F.softplus((score[:, None] - score) * (wanted[:, None] - wanted).sign()).mean()


def pairs(m, out, b):
    first, second = out.mean((1, 2)).view(-1, 2).T
    return -F.logsigmoid(first - second).mean()


def in_a_vector(m, out, b):
    terms = torch.zeros(2, dtype=F64)
    terms[0], terms[1] = errors(out, b).sum() / 9, out.square().mean()
    return terms.sum()


class OwnMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, mask):
        ctx.weights = torch.from_numpy(mask.numpy() / mask.numpy().sum())
        return torch.tensor((values * ctx.weights).numpy().sum())

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weights, None


ACROSS_ROWS = {
    "triplets": hard_triplets,
    "ranking": ranking,
    "hardest rows": lambda m, out, b: errors(out, b).mean(1).topk(2).values.mean(),
    "pairs": pairs,
    "terms in a vector": in_a_vector,
    "a function's own mean": lambda m, out, b: OwnMean.apply(
        errors(out, b), b["mask"] + 0.5 * b["target"][..., 0]
    ),
    "contrastive": lambda m, out, b: F.cross_entropy(
        out[:, 0] @ out[:, 1].T, torch.arange(len(out))
    ),
    "dice": dice,
    "root of a mean": lambda m, out, b: errors(out, b).mean().sqrt(),
    "whitened": whitened,
    "product of means": lambda m, out, b: 1e-3 * (out.softmax(-1).mean((0, 1)) ** 2).sum(),
    "maximum": lambda m, out, b: errors(out, b).max(),
    "same value": same_value,
}


def loss_of(*terms, factors=None):
    def loss_fn(model, batch):
        out = model(batch["x"])
        values = [term(model, out, batch) for term in terms]
        return sum(v * f for v, f in zip(values, factors, strict=True)) if factors else values[0]

    return loss_fn
