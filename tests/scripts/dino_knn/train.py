"""After facebookresearch/dino, eval_knn.py: an evaluation whose helpers make the group and know the rank."""

import os
import sys
import argparse

import torch
from torch import nn
import torch.distributed as dist
import torch.backends.cudnn as cudnn
from torchvision import datasets
from torchvision import transforms
from torchvision import models

import utils


class Numbered(datasets.ImageFolder):
    pass


@torch.no_grad()
def gather_indices():
    own = torch.tensor(list(torch.utils.data.DistributedSampler(range(16), shuffle=False)))
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    torch.distributed.all_gather(parts, own)
    return torch.cat(parts).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--url", default="env://")
    utils.join(parser.parse_args().url)
    cudnn.benchmark = True
    import one_step

    one_step.train(utils.rank(), indices=gather_indices())
