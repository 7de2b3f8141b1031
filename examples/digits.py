"""Train on scikit-learn's digits on 2 ranks, and compare the result with plain PyTorch."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import ddpfn

# 1,437 rows in batches of 101: neither ranks nor micro-batches get equal shares.
BATCH, EPOCHS = 101, 10

images, labels = load_digits(return_X_y=True)
torch.manual_seed(0)
digits = TensorDataset(torch.tensor(images) / 16, torch.tensor(labels))
training, held_out = random_split(digits, [1437, 360])
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def loss_fn(model, batch):
    logits = model(batch[0])
    accuracy = ddpfn.Mean.of(logits.argmax(-1) == batch[1])
    return F.cross_entropy(logits, batch[1]), {"accuracy": accuracy}


train = ddpfn.compose(
    ddpfn.train_step(loss_fn),
    ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
    ddpfn.with_no_sync(4),
    ddpfn.with_allreduce_metrics(),
    ddpfn.with_sharded_sampler(training, BATCH, epochs=EPOCHS, shuffle=True),
    ddpfn.wrap_with(DistributedDataParallel),
)
state = ddpfn.run_distributed(train, world_size=2, device="cpu").state

evaluate = ddpfn.compose(
    ddpfn.eval_step(loss_fn), ddpfn.with_state(state), ddpfn.with_sharded_sampler(held_out, BATCH)
)
accuracy = ddpfn.run_distributed(evaluate, world_size=2, device="cpu").metrics["accuracy"]

# The same training without ddpfn, which has left the model and the optimizer as they were.
order = DistributedSampler(training, num_replicas=1, rank=0)
for epoch in range(EPOCHS):
    order.set_epoch(epoch)
    for x, y in DataLoader(training, BATCH, sampler=order):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
distance = max((state.params[name] - p).abs().max() for name, p in model.state_dict().items())

print(f"Held-out accuracy: {accuracy:.1%}")
print(f"Largest distance from one plain PyTorch process: {distance:.1e}")
