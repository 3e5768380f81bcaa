import math
import inspect
from dataclasses import dataclass

import torch
import torch.nn as nn
from torch.nn import functional as F


@dataclass
class Shape:
    width: int = 8


class Network(nn.Module):
    @torch.no_grad()
    def sample(self, tokens):
        return F.softmax(self(tokens), dim=-1)
