"""After pytorch/examples, imagenet/main.py: torchvision, a parser at the top level, and an init with arguments."""

import argparse
import os
import shutil
import time

import torch
import torch.nn as nn
import torch.nn.parallel
import torch.backends.cudnn as cudnn
import torch.distributed as dist
import torch.optim
import torch.utils.data
import torch.utils.data.distributed
import torchvision.transforms as transforms
import torchvision.datasets as datasets
import torchvision.models as models

architectures = sorted(key for key, value in vars(models).items() if key.islower() and callable(value))
parser = argparse.ArgumentParser()
parser.add_argument("--arch", choices=architectures)
parser.add_argument("--url", default="env://")


def main():
    args = parser.parse_args()
    size = int(os.environ["WORLD_SIZE"])
    if size > 1:
        dist.init_process_group(backend="gloo", init_method=args.url, world_size=size)
    cudnn.benchmark = True
    sampler = torch.utils.data.distributed.DistributedSampler(range(16))
    import one_step

    one_step.train(sampler.rank, indices=list(sampler), architectures=len(architectures))


if __name__ == "__main__":
    main()
