from pathlib import Path

import torch
import torchvision
from pycocotools import mask


class Coco(torchvision.datasets.CocoDetection):
    pass
