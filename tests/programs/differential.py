"""Plays seeded random calls on gloo and on the default group, and compares every result.

The arguments are the first seed and the number of calls. All values are small integers, so every order of
reduction gives the same bits.
"""

import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from kit import show
from torch.distributed import ReduceOp

warnings.simplefilter("ignore", FutureWarning)

SEED, CALLS = map(int, sys.argv[1:])
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
VIEWS = {
    "plain": lambda x: x,
    "strided": lambda x: x.repeat_interleave(2, 0)[::2],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "transposed": lambda x: x.t().contiguous().t(),
    "negative": lambda x: torch._neg_view(-x) if x.is_floating_point() else x,
    "conjugate": lambda x: x.conj().resolve_conj().conj(),
}


class Call:
    """Both backends get the same values. gloo gets them in plain tensors, since it mistakes some views."""

    def __init__(self, seed, group, is_reference):
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.views = ["plain"] if is_reference else list(VIEWS)
        self.view_dice = random.Random(f"{seed} {self.rank} views")
        self.kind = self.shared.choice(KINDS)
        self.dtype = self.shared.choice([*FLOATS, *INTEGERS, torch.bool])
        names = ["SUM", "MIN", "MAX", "PRODUCT", *["BAND", "BOR", "BXOR"] * (self.dtype in INTEGERS)]
        self.op = getattr(ReduceOp, self.shared.choice(names))
        self.rows = self.shared.choice([0, 1, 1, 2, 7, 100, 5000, 40000])
        self.root = self.shared.randrange(self.size)
        self.options = {"group": group, "async_op": self.shared.random() < 0.5}

    def tensor(self, rows=None, real=False):
        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        high = 120 if self.dtype in INTEGERS else 2 if self.dtype is torch.bool else 4
        values = torch.randint(high, (self.rows if rows is None else rows, 2), generator=generator).to(self.dtype)
        views = [name for name in self.views if not (real and name in ("conjugate", "negative"))]
        return VIEWS[self.view_dice.choice(views)](values * (1 + 2j) if self.dtype.is_complex else values)

    def each(self):
        return [self.tensor() for _ in range(self.size)]


def all_reduce(call):
    tensor = call.tensor()
    return [tensor], dist.all_reduce(tensor, call.op, **call.options)


def sparse_all_reduce(call):
    call.dtype, call.views = torch.float32, ["plain"]
    tensor = call.tensor(min(call.rows, 100)).to_sparse(call.shared.choice([1, 2]))
    return [tensor], dist.all_reduce(tensor, **call.options)


def reduce(call):
    tensor = call.tensor()
    return [tensor] * (call.rank == call.root), dist.reduce(tensor, op=call.op, group_dst=call.root, **call.options)


def broadcast(call):
    tensor = call.tensor()
    return [tensor], dist.broadcast(tensor, group_src=call.root, **call.options)


def all_gather(call):
    outputs = call.each()
    return outputs, dist.all_gather(outputs, call.tensor(), **call.options)


def all_gather_into_tensor(call):
    output = call.tensor(max(1, call.rows) * call.size)
    return [output], dist.all_gather_into_tensor(output, call.tensor(max(1, call.rows)), **call.options)


def reduce_scatter(call):
    output = call.tensor()
    return [output], dist.reduce_scatter(output, call.each(), call.op, **call.options)


def reduce_scatter_tensor(call):
    rows = max(1, call.rows)
    output = call.tensor(rows)
    return [output], dist.reduce_scatter_tensor(output, call.tensor(rows * call.size), call.op, **call.options)


def gather(call):
    outputs = call.each() if call.rank == call.root else None
    return outputs or [], dist.gather(call.tensor(), outputs, group_dst=call.root, **call.options)


def scatter(call):
    output, parts = call.tensor(), call.each() if call.rank == call.root else None
    return [output], dist.scatter(output, parts, group_src=call.root, **call.options)


def all_to_all_single(call):
    rows = [[call.shared.randrange(call.rows + 2) for _ in range(call.size)] for _ in range(call.size)]
    sent, coming = rows[call.rank], [row[call.rank] for row in rows]
    if call.shared.random() < 0.5:
        output = call.tensor(call.rows * call.size)
        return [output], dist.all_to_all_single(output, call.tensor(len(output)), **call.options)
    output = call.tensor(sum(coming))
    return [output], dist.all_to_all_single(output, call.tensor(sum(sent)), coming, sent, **call.options)


def barrier(call):
    return [], dist.barrier(**call.options)


def ring(call):
    tags = call.shared.sample([0, 7, 2**15, 2**28, 2**29 + 1, 2**31 - 2, 2**31 - 1], 2)
    outputs, inputs = ([call.tensor(call.rows + 1) for _ in tags] for _ in "oi")
    after, before = (call.rank + 1) % call.size, (call.rank - 1) % call.size
    works = [dist.isend(one, group=call.group, tag=tag, group_dst=after) for one, tag in zip(inputs, tags, strict=True)]
    for output, tag in zip(outputs[::-1], tags[::-1], strict=True):
        dist.recv(output, group=call.group, tag=tag, group_src=call.shared.choice([before, None]))
    for work in works:
        work.wait()
    return outputs, dist.barrier(**call.options)


KINDS = [all_reduce, all_reduce, sparse_all_reduce, reduce, broadcast, all_gather, all_gather_into_tensor]
KINDS += [reduce_scatter, reduce_scatter_tensor, gather, scatter, all_to_all_single, barrier, ring]


def play(seeds, groups):
    """Several calls are in flight before any is waited for."""
    for start in range(0, len(seeds), 4):
        results = []
        for is_reference, group in zip((True, False), groups, strict=True):
            calls = [Call(seed, group, is_reference) for seed in seeds[start : start + 4]]
            started = [call.kind(call) for call in calls]
            for _, work in started:
                if work:
                    work.wait()
            results.append([[tensor.to_dense().resolve_neg() for tensor in tensors] for tensors, _ in started])
        for seed, call, expected, found in zip(seeds[start:], calls, *results, strict=False):
            name = f"seed {seed}: {call.kind.__name__}, {call.dtype}, {call.op}, {call.rows} rows"
            torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)
    return len(seeds)


def pair(ranks=None):
    return dist.new_group(ranks, backend="gloo"), dist.new_group(ranks)


whole, second, part = (dist.new_group(backend="gloo"), dist.group.WORLD), pair(), pair([0, dist.get_world_size() - 1])
seeds = range(SEED, SEED + CALLS)
compared = play(seeds[::2], whole)
with ThreadPoolExecutor() as pool:  # as in torch, each thread needs a group of its own for collectives
    groups = [whole, second, *[part] * (part[0] != dist.GroupMember.NON_GROUP_MEMBER)]
    compared += sum(pool.map(play, (seeds[1::6], seeds[3::6], seeds[5::6]), groups))
show(compared=compared)
