"""Holds the default group to values that are worked out by hand. For three ranks.

Each check prints its name when it has passed. The arguments are the backend's family (gloo, nccl or mpi) and a device.
"""

import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

warnings.simplefilter("ignore", FutureWarning)  # some names here are the ones that torch 2.8 also has

RANK = dist.get_rank()
FAMILY, DEVICE = sys.argv[1:]
OVER_MPI, OVER_NCCL = FAMILY == "mpi", FAMILY == "nccl"
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
CHECKS = []


def check(function):
    CHECKS.append(function)


def same(tensor, values):
    assert tensor.tolist() == values, f"rank {RANK}: {tensor} is not {values}"


def both_ways(call):
    """Yields after a blocking call and after an asynchronous one, each on fresh tensors."""
    for async_op in (False, True):
        result, work = call(async_op)
        if async_op:
            work.wait()
            assert work.is_completed() or not OVER_MPI
        yield result


def strided(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).repeat_interleave(2)[::2]


@check
def reduce_ops():
    # The ranks hold [1, 6], [2, 3] and [3, 6].
    results = {"SUM": [6, 15], "PRODUCT": [6, 108], "MIN": [1, 3], "MAX": [3, 6]}
    bitwise = {"BAND": [0, 2], "BOR": [3, 7], "BXOR": [0, 3]} if not OVER_NCCL else {}
    for dtype in FLOATS + INTEGERS:
        average = {"AVG": [2, 5]} if OVER_MPI else {}
        for name, expected in (results | average | (bitwise if dtype in INTEGERS else {})).items():
            op, own = getattr(ReduceOp, name), [[1, 6], [2, 3], [3, 6]][RANK]
            tensor = torch.tensor(own, dtype=dtype)
            dist.all_reduce(tensor, op)
            same(tensor, expected)
            tensor = torch.tensor(own, dtype=dtype)
            dist.reduce(tensor, 1, op)
            if RANK == 1 or OVER_MPI:
                same(tensor, expected if RANK == 1 else own)


@check
def odd_types():
    tensor = torch.tensor([RANK + 1j])
    dist.all_reduce(tensor)
    same(tensor, [3 + 3j])
    for op, expected in ((ReduceOp.SUM, [True, True, False]), (ReduceOp.MIN, [False, True, False])):
        flags = torch.tensor([RANK == 1, True, False])
        dist.all_reduce(flags, op)
        same(flags, expected)
    high = torch.tensor([[1, 200, 100][RANK]], dtype=torch.uint8)
    dist.all_reduce(high, ReduceOp.MAX)
    same(high, [200])
    scalar = torch.tensor(1.0, requires_grad=True)
    dist.all_reduce(scalar)
    same(scalar, 3)
    if OVER_MPI:
        tensor = torch.tensor([RANK + 1.0])
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.5))
        same(tensor, [3])


@check
def broadcast():
    def call(async_op):
        tensor = torch.tensor([RANK, 7], dtype=torch.bfloat16)
        return tensor, dist.broadcast(tensor, 2, async_op=async_op)

    for tensor in both_ways(call):
        same(tensor, [2, 7])


@check
def all_gather():
    def into_list(async_op):
        parts = [torch.zeros(2) for _ in range(3)]
        return parts, dist.all_gather(parts, torch.tensor([RANK, 5.0]), async_op=async_op)

    def in_place(async_op):
        whole = torch.full((3,), RANK + 1.0)
        return whole, dist.all_gather_into_tensor(whole, whole[RANK : RANK + 1], async_op=async_op)

    for parts in both_ways(into_list):
        same(torch.cat(parts), [0, 5, 1, 5, 2, 5])
    for whole in both_ways(in_place):
        same(whole, [1, 2, 3])
    if OVER_MPI:
        parts = [torch.zeros(size) for size in (0, 1, 2)]
        dist.all_gather(parts, torch.full((RANK,), float(RANK)))
        same(torch.cat(parts), [1, 2, 2])


@check
def reduce_scatter():
    source = torch.arange(6, dtype=torch.float16) + RANK
    expected = [[3, 6], [9, 12], [15, 18]][RANK]

    def from_list(async_op):
        part = torch.zeros(2, dtype=torch.float16)
        return part, dist.reduce_scatter(part, list(source.split(2)), async_op=async_op)

    def from_tensor(async_op):
        part = torch.zeros(2, dtype=torch.float16)
        return part, dist.reduce_scatter_tensor(part, source, async_op=async_op)

    for part in (*both_ways(from_list), *both_ways(from_tensor)):
        same(part, expected)
    same(source, [RANK + place for place in range(6)])
    if OVER_MPI:
        part = torch.zeros(2)
        dist.reduce_scatter_tensor(part, source.float(), ReduceOp.AVG)
        same(part, [2 * RANK + 1, 2 * RANK + 2])


@check
def all_to_all():
    source = torch.arange(3.0) + 10 * RANK

    def even(async_op):
        result = torch.zeros(3)
        return result, dist.all_to_all_single(result, source, async_op=async_op)

    for result in both_ways(even):
        same(result, [RANK, 10 + RANK, 20 + RANK])
    rows = torch.zeros(3 * RANK, 2)  # each rank sends p rows to rank p
    dist.all_to_all_single(rows, torch.full((3, 2), float(RANK)), [RANK] * 3, [0, 1, 2])
    same(rows[:, 1], [[], [0, 1, 2], [0, 0, 1, 1, 2, 2]][RANK])
    if OVER_MPI:
        parts = [torch.zeros(1) for _ in range(3)]
        dist.all_to_all(parts, list(source.split(1)))
        same(torch.cat(parts), [RANK, 10 + RANK, 20 + RANK])


@check
def gather_and_scatter():
    parts = [torch.zeros(1) for _ in range(3)] if RANK == 1 else None
    dist.gather(torch.tensor([RANK * 2.0]), parts, 1)
    if parts:
        same(torch.cat(parts), [0, 2, 4])
    part = torch.zeros(1)
    dist.scatter(part, parts and parts[::-1], 1)
    same(part, [4 - 2 * RANK])
    if hasattr(dist, "gather_single") and OVER_MPI:  # new in torch 2.14
        whole = torch.zeros(3, 2) if RANK == 1 else None
        dist.gather_single(torch.tensor([RANK, 7.0]), whole, 1)
        if RANK == 1:
            same(whole, [[0, 7], [1, 7], [2, 7]])


@check
def send_and_recv():
    after, before = (RANK + 1) % 3, (RANK - 1) % 3
    tensor = torch.zeros(100_000)
    ring = [dist.P2POp(dist.isend, tensor + RANK, after), dist.P2POp(dist.irecv, tensor, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(tensor.unique(), [before])
    if OVER_NCCL:  # it has no tags, and receives from no unnamed rank
        return
    one = torch.zeros(1)
    if RANK == 2:
        for work in [dist.isend(one + tag, 0, tag=tag) for tag in (5, 6)]:
            work.wait()
    elif RANK == 0:
        dist.recv(one, 2, tag=6)
        same(one, [6])
        assert dist.recv(one, tag=5) == 2
        same(one, [5])
    dist.barrier()


@check
def objects():
    gathered = [None] * 3
    dist.all_gather_object(gathered, {"rank": "x" * RANK})
    assert gathered == [{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]
    items = [RANK, "a" * RANK]
    dist.broadcast_object_list(items, 2)
    assert items == [2, "aa"]
    dist.gather_object(RANK, gathered if RANK == 0 else None, 0)
    dist.scatter_object_list(items, gathered[::-1] if RANK == 0 else None, 0)
    assert items[0] == 2 - RANK


@check
def empty_and_strided():
    empty = torch.zeros(0)
    dist.all_reduce(empty)
    dist.broadcast(empty, 0)
    dist.all_gather([empty.clone() for _ in range(3)], empty)
    same(empty, [])
    if OVER_MPI:
        dist.all_gather_into_tensor(empty.clone(), empty)
        dist.reduce_scatter_tensor(empty.clone(), empty)
        dist.all_to_all_single(empty.clone(), empty)
        matrix = torch.full((2, 2), RANK + 1.0)
        dist.all_reduce(matrix[:, 0])
        dist.broadcast(matrix[:, 1], 1)
        same(matrix, [[6, 2], [6, 2]])
        whole, part = strided([0] * 6), strided([0, 0])
        dist.all_gather_into_tensor(whole, strided([RANK, 1]))
        same(whole, [0, 1, 1, 1, 2, 1])
        dist.reduce_scatter_tensor(part, whole)
        same(part, [3 * RANK, 3])
        if RANK < 2:
            dist.recv(part, 1) if RANK == 0 else dist.send(part, 0)
            same(part, [3, 3])
        with torch.inference_mode():
            half = torch.ones(2, dtype=torch.float16)
            dist.all_reduce(half, async_op=True).wait()
        same(half, [3, 3])


@check
def overlap():
    """The call returns before the peers have come, and completes while this rank makes no call at all."""
    store = dist.distributed_c10d._get_default_store()
    tensor = torch.ones(1_000_000)
    if RANK:
        store.wait(["posted"])
        dist.all_reduce(tensor)
        store.set(f"done{RANK}", "")
    else:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        store.set("posted", "")
        store.wait(["done1", "done2"])
        while not work.is_completed():
            time.sleep(0.01)
        same(work.get_future().then(lambda done: done.value()[0][:1] + 1).wait(), [4])
    same(tensor.unique(), [3])
    tensors = [torch.tensor([float(index)]) for index in range(7)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:-1]]
    dist.all_reduce(tensors[-1])
    for work in works:
        work.wait()
    same(torch.cat(tensors), [0, 3, 6, 9, 12, 15, 18])


@check
def new_groups():
    for members in ([0, 2], [1], [1, 2], [0, 1, 2]):
        group = dist.new_group(members)
        if RANK in members:
            tensor = torch.tensor([2**RANK])
            dist.all_reduce(tensor, group=group)
            same(tensor, [sum(2**member for member in members)])
            tensor.fill_(RANK)
            dist.broadcast(tensor, members[-1], group)
            same(tensor, members[-1:])
            assert dist.get_backend(group) == dist.get_backend()
            dist.barrier(group)
            dist.destroy_process_group(group)


@check
def device_mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = init_device_mesh(DEVICE, (3,))
    partial = DTensor.from_local(torch.arange(3.0), mesh, [Partial()])
    same(partial.redistribute(mesh, [Shard(0)]).full_tensor(), [0, 3, 6])


@check
def beside_the_programs_mpi():
    if OVER_MPI:
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        anything = world.irecv(source=RANK)
        tensor = torch.ones(1)
        work = dist.all_reduce(tensor, async_op=True) if RANK == 0 else None
        assert world.allgather(RANK) == [0, 1, 2]
        work.wait() if work else dist.all_reduce(tensor)
        dist.all_to_all([tensor.clone() for _ in range(3)], [tensor] * 3)
        world.send("own", RANK)
        assert anything.wait() == "own"
        same(tensor, [3])


if DEVICE != "cpu":
    torch.set_default_device(DEVICE)
for function in CHECKS:
    function()
    print(function.__name__)
print("backend", dist.get_backend(), len(CHECKS))
