"""torch's own features on the default group. Shows the numbers that each gives, to be compared with gloo's."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from kit import RANK, show
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

warnings.simplefilter("ignore")


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def train(net, steps=4, batch=lambda step: torch.full((2, 8), RANK + step / 4)):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        net(batch(step)).square().mean().backward()
        optimizer.step()
    return list(net.parameters())


def sparse():
    torch.manual_seed(0)
    return train(DDP(nn.Embedding(10, 2, sparse=True)), batch=lambda step: torch.tensor([RANK, step]))


def join():
    net = model()
    net[1].unused = nn.Linear(1, 1)
    ddp = DDP(net, find_unused_parameters=True)
    with ddp.join():
        return train(ddp, 2 + 2 * RANK)


def hooks():
    halves, power = DDP(model()), DDP(model())
    halves.register_comm_hook(None, default_hooks.fp16_compress_hook)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    power.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(halves) + train(power)


def compiled():
    def reduced(tensor):
        dist.all_reduce(tensor := tensor * 2)
        return tensor + dist.get_rank(dist.group.WORLD) * 0

    net = nn.Sequential(model(), nn.BatchNorm1d(2))
    whole = torch.compile(reduced, backend="aot_eager", fullgraph=True)(torch.tensor([RANK + 1.0]))
    return [whole, *train(torch.compile(DDP(net), backend="aot_eager"), batch=lambda _: torch.eye(8) * (RANK + 1))]


def sharded(seed=0):
    net, mesh = model(seed), init_device_mesh("cpu", (2,))
    for module in (net[0], net[2], net):
        fully_shard(module, mesh=mesh)
    return net


def fsdp2():
    return [parameter.full_tensor() for parameter in train(sharded())]


def dtensor():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    matrix = distribute_tensor(torch.arange(20.0).view(5, 4), mesh, [Shard(0), Replicate()])
    return [(matrix.t() @ matrix).full_tensor(), matrix.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor()]


def checkpoints():
    saved, loaded, sent, path = sharded(1), sharded(2), sharded(3), f"checkpoint-{dist.get_backend()}"
    dcp.async_save(get_model_state_dict(saved), checkpoint_id=path).result()
    dcp.load(state := get_model_state_dict(loaded), checkpoint_id=path)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(sent, {} if RANK else model(4).state_dict(), options=options)
    return [tensor.full_tensor() for tensor in (*state.values(), *sent.parameters())]


def profiler():
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    return [torch.tensor([sum(event.name.endswith(":all_reduce") for event in profile.events())])]


for feature in (sparse, join, hooks, compiled, fsdp2, dtensor, checkpoints, profiler):
    numbers = torch.cat([tensor.detach().flatten().float() for tensor in feature()])
    with open(f"{dist.get_backend()}-{feature.__name__}-{RANK}.txt", "w") as file:
        file.write(" ".join(map(str, numbers.tolist())))
show(done=True)
