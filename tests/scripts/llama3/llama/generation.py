import json
import os
from pathlib import Path
from typing import TypedDict

import torch
import torch.nn.functional as F
from fairscale.nn.model_parallel.initialize import (
    get_model_parallel_rank,
    initialize_model_parallel,
    model_parallel_is_initialized,
)

import tiktoken
from tiktoken.load import load_tiktoken_bpe


class Answer(TypedDict, total=False):
    text: str


class Generator:
    @staticmethod
    def build(seed):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        if not model_parallel_is_initialized():
            initialize_model_parallel(int(os.environ.get("WORLD_SIZE", 1)))
        torch.manual_seed(seed)
        return get_model_parallel_rank()
