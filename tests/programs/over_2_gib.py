import warnings

import torch
import torch.distributed as dist
from kit import RANK, show

warnings.simplefilter("ignore", FutureWarning)
size = (1 << 31) + 6


def holds(tensor, value):
    return tensor.min().item() == tensor.max().item() == value


big = torch.full((size,), RANK + 1, dtype=torch.int8)
dist.all_reduce(big)
assert holds(big, 3)
dist.broadcast(big.fill_(RANK), 1)
assert holds(big, 1)
dist.recv(big, 0) if RANK else dist.send(big.fill_(9), 1)
assert holds(big, 9)
half = torch.full((size // 2,), RANK + 4, dtype=torch.int8)
dist.all_gather_into_tensor(big, half)
assert holds(big[: size // 2], 4) and holds(big[size // 2 :], 5)
dist.reduce_scatter_tensor(half, big)
assert holds(half, 8 + 2 * RANK)
other = torch.empty_like(big)
dist.all_to_all_single(other, big)
show(right=holds(other, 4 + RANK))
