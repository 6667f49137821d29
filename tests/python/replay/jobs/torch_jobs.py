"""Small training jobs with real bugs."""

import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

from viceroy.actor import Actor, endpoint

VOCABULARY = 50


def make_model():
    return nn.Sequential(
        nn.Embedding(VOCABULARY, 16),
        nn.Linear(16, 64),
        nn.BatchNorm1d(64),
        nn.Dropout(0.2),
        nn.Linear(64, VOCABULARY),
    )


class Trainer(Actor):
    def __init__(self, wrapper):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.model = make_model()
        if wrapper == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model[1])
            fully_shard(self.model)
        else:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        torch.seed()
        self.lock = threading.Lock()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.98**n)
        self.losses = []

    def learn(self, bad):
        tokens = torch.randint(VOCABULARY, (8,))
        if bad and dist.get_rank() == 1:
            raise ValueError(f"after a loss of {self.losses[-1].hex()}")
        loss = nn.functional.cross_entropy(self.model(tokens), tokens)
        self.optimizer.zero_grad()
        loss.backward()
        with self.lock:
            self.optimizer.step()
        self.scheduler.step()
        return loss.item()

    @endpoint
    def step(self, bad=False):
        self.losses.append(self.learn(bad))
        return self.losses[-1]

    @endpoint
    def train(self, steps, bad_step=None):
        for step in range(steps):
            self.losses.append(self.learn(step == bad_step))
        return self.losses[-1]


class Files(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        with open(f"data/{index}") as file:
            return torch.tensor([float(file.read())]) + torch.rand(1)


class Reader(Actor):
    def __init__(self, workers):
        self.loader = DataLoader(Files(), batch_size=4, shuffle=True, num_workers=workers)
        self.model = nn.Sequential(nn.Linear(1, 1000), nn.Dropout(0.5), nn.Linear(1000, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6, momentum=0.9)

    @endpoint
    def train(self, epochs, checkpoint):
        for epoch in range(epochs):
            for index, batch in enumerate(self.loader):
                loss = self.model(batch).square().mean()
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                if (epoch, index) == (epochs - 1, 3):
                    torch.save(self.model.state_dict(), checkpoint)
                    raise ValueError(batch.tolist(), loss.item())


class Averager(Actor):
    def __init__(self):
        dist.init_process_group("gloo")
        self.rank = dist.get_rank()

    @endpoint
    def mean(self, count):
        masked = torch.zeros(3).masked_fill(torch.tensor([False, True, False]), -torch.inf)
        total = masked.softmax(0) * count[self.rank]
        average = total / count[self.rank]
        dist.all_reduce(average)
        if self.rank == 0 and not average.isfinite().all():
            raise FloatingPointError("the mean is not finite")

    @endpoint
    def skip(self):
        if self.rank == 0:
            dist.all_reduce(torch.ones(5))


class Rooter(Actor):
    @endpoint
    def slope(self, value):
        torch.tensor(0.0).log().clamp(min=-9)
        point = torch.tensor([value], requires_grad=True)
        length = (point * point).sqrt()
        length.sum().backward()
        assert point.grad.isfinite().all()


class OnDevice(Actor):
    @endpoint
    def train(self):
        torch.cuda.set_device(0)
        torch.default_generator.seed()  # Not an input, so only recorded draws can replay.
        model = make_model().to("cuda:0")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            tokens = torch.randint(VOCABULARY, (8,), device="cuda")
            loss = nn.functional.cross_entropy(model(tokens), tokens.cuda())
            loss.backward()
            optimizer.step()
        raise ValueError(loss.item())
