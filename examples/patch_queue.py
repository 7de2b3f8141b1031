"""Data that shards itself: a TorchIO queue of patches. It needs the `torchio` package."""

import torch
import torchio as tio
from torch import nn
from torch.nn import functional as F

import ddpfn


def subject():
    scan = torch.randn(1, 16, 16, 16)
    return tio.Subject(scan=tio.ScalarImage(tensor=scan), mask=tio.LabelMap(tensor=scan > 0))


torch.manual_seed(0)
subjects = tio.SubjectsDataset([subject() for _ in range(5)])


def patches(shard):
    """One rank gets 3 subjects and the other 2, so it runs dry first. Nothing is padded."""
    queue = tio.Queue(
        subjects,
        max_length=12,
        samples_per_volume=6,
        sampler=tio.UniformSampler(8),
        subject_sampler=shard.sampler(subjects, shuffle=True),
        shuffle_subjects=False,
    )
    return tio.SubjectsLoader(queue, batch_size=4)


def loss_fn(model, batch):
    scans, masks = batch["scan"][tio.DATA], batch["mask"][tio.DATA].float()
    loss = F.binary_cross_entropy_with_logits(model(scans), masks)
    return loss, {"patches": ddpfn.Sum(len(scans))}


model = nn.Conv3d(1, 1, 3, padding=1)
train = ddpfn.compose(
    ddpfn.train_step(loss_fn),
    ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.Adam(model.parameters(), lr=0.1))),
    ddpfn.with_batches(patches, epochs=3),
)
result = ddpfn.run_distributed(train, world_size=2, device="cpu")
for epoch in result.epochs:
    print(f"{epoch['patches']} patches, loss {epoch['loss']:.3f}")
