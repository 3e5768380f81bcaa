import os
import sys

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
import numpy as np
import torch.distributed as dist
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer


def is_first():
    return not dist.is_initialized() or dist.get_rank() == 0


def join():
    if "RANK" in os.environ:
        dist.init_process_group(backend="gloo")
