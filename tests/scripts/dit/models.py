import torch
import torch.nn as nn
import numpy as np
import math
from timm.models.vision_transformer import PatchEmbed, Attention, Mlp


class Block(nn.Module):
    @staticmethod
    def embed(steps, width=16):
        return torch.outer(steps, torch.arange(width))


def small(**more):
    return Block(**more)


SIZES = {"small": small}
