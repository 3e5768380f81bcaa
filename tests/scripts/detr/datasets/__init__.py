import torch.utils.data
import torchvision

from .coco import Coco
