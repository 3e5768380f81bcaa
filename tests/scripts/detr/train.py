"""After facebookresearch/detr, main.py: its own package is named datasets, and needs the compiled pycocotools."""

import argparse
import datetime
import json
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

import datasets
import misc
from matcher import match


def main():
    misc.join()
    random.seed(9 + misc.rank())
    import one_step

    one_step.train(misc.rank(), draw=random.random(), is_own=hasattr(datasets, "Coco"))


if __name__ == "__main__":
    main()
