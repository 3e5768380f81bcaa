import enum
import math

import numpy as np
import torch as th


class Target(enum.Enum):
    NOISE = enum.auto()
    IMAGE = enum.auto()
