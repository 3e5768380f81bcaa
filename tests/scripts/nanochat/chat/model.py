from functools import partial
from dataclasses import dataclass

import torch
import torch.nn as nn
import torch.nn.functional as F

from chat.common import DTYPE


@dataclass
class Shape:
    width: int = 8
