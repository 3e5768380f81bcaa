"""Calls that a backend in Python can get wrong. For two ranks. The arguments name some."""

import datetime
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from kit import RANK, show

warnings.simplefilter("ignore", FutureWarning)
PEER = 1 - RANK


def threads():
    def receive():
        for _ in range(300):
            dist.recv(number := torch.zeros(1), PEER)
            got.append(number.item())

    got = []
    thread = threading.Thread(target=receive)
    thread.start()
    for number in range(300):
        dist.send(torch.tensor([float(number)]), PEER)
    thread.join()
    assert got == list(range(300))


def conjugates():
    output = torch.zeros(1, dtype=torch.complex64)
    dist.reduce_scatter_tensor(output, torch.tensor([1 + 2j, 1 + 2j]).conj())
    assert output.item() == 2 - 4j
    dist.group.WORLD.broadcast(output := torch.tensor([RANK + 1j]).conj(), 1).wait()
    assert output.item() == 1 - 1j


def short_forms():
    group, tensor, outputs = dist.group.WORLD, torch.tensor([RANK + 1.0]), [torch.zeros(1), torch.zeros(1)]
    group.allgather(outputs, tensor).wait()
    group.allreduce(tensor).wait()
    group.allreduce([tensor], dist.ReduceOp.PRODUCT).wait()
    group.reduce(tensor, root=1).wait()
    group.broadcast(tensor, 1).wait()
    group.barrier().wait()
    assert [*outputs, tensor] == [1, 2, 18]


def wrong_calls():
    """Each raises on both ranks, and the group works afterwards."""
    ones, only_0 = torch.ones, int(RANK == 0)
    calls = [
        lambda: dist.all_gather([ones(4), ones(4)], ones(2)),
        lambda: dist.all_gather_into_tensor(ones(4 + only_0), ones(2)),
        lambda: dist.all_reduce(ones(2 + only_0)),
        lambda: dist.all_reduce(ones(2, dtype=[torch.float32, torch.int32][RANK]), async_op=True).wait(),
        lambda: dist.all_reduce(ones(2)) if RANK else dist.broadcast(ones(2), 0),
        lambda: dist.all_reduce(ones(2), dist.ReduceOp.BAND),
        lambda: dist.all_reduce(ones(1).expand(2)),
        lambda: dist.all_reduce(ones(2).to_sparse(), dist.ReduceOp.MAX),
        lambda: dist.all_reduce(ones(2, device="meta")),
        lambda: dist.broadcast(ones(2).to_sparse(), 0),
        lambda: dist.broadcast(ones(2), RANK),
        lambda: dist.gather(ones(2), [ones(2), ones(3)] if only_0 else None),
        lambda: dist.all_to_all_single(ones(2), ones(2 + only_0), [1, 1], [1, 1 + only_0]),
        lambda: dist.send(ones(1), PEER, tag=-1),
    ]
    for call in calls:
        with pytest.raises(RuntimeError):
            call()
        dist.all_reduce(total := ones(1))
        assert total == 2


def timeouts():
    for call in (dist.barrier, lambda group: dist.recv(torch.ones(1), 1, group), ddp_step):
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        if RANK == 0:
            with pytest.raises(RuntimeError, match="within 2 s"):
                call(group)
        dist.barrier()


def ddp_step(group):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group, init_sync=False)
    model(torch.ones(1)).backward()


def progress_in_the_background():
    """A large send completes while its rank makes no call."""
    store, tensor = dist.distributed_c10d._get_default_store(), torch.ones(1 << 22)
    if RANK:
        dist.recv(tensor, 0, tag=2**31 - 1)
        store.set("received", "")
    else:
        work = dist.isend(tensor, 1, tag=2**31 - 1)
        store.wait(["received"], datetime.timedelta(seconds=60))
        work.wait()


def waiting_takes_no_core():
    start = time.process_time()
    time.sleep(3 * RANK)
    dist.all_reduce(torch.ones(1))
    assert time.process_time() - start < 1


def memory():
    def run(count):
        for index in range(count):
            if index % 10 == 0:
                dist.send(tensor, 1) if RANK == 0 else dist.recv(tensor, 0)
            elif work := dist.all_reduce(tensor, async_op=index % 50 == 1):
                work.wait()

    tensor, standing = torch.zeros(2), dist.irecv(torch.zeros(1), PEER, tag=9)
    run(20_000)
    before = psutil.Process().memory_info().rss
    run(1_000_000)
    assert psutil.Process().memory_info().rss - before < 5 << 20
    dist.send(torch.zeros(1), PEER, tag=9)
    standing.wait()


for way in sys.argv[1:]:
    globals()[way]()
show(right=True)
