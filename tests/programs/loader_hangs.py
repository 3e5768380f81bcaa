"""A DDP training whose loader hangs on rank 1 after some steps, until there is a file `go`."""

import os
import sys
import time

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

RANK = int(os.environ["RANK"])


class Shards(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        while (RANK, index) == (1, 20) and not os.access("go", os.F_OK):
            time.sleep(0.5)
        return torch.ones(4)


if not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(DataLoader(Shards(), num_workers=int(sys.argv[1]))):
    model(batch).sum().backward()
    optimizer.step()
    if step == 19:
        with open(f"up{RANK}", "w") as file:
            file.write(str(os.getpid()))
