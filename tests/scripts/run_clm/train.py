"""After huggingface/transformers, run_clm.py: datasets comes first, and TrainingArguments makes the group."""

import logging
import math
import os
import sys
from dataclasses import dataclass, field
from itertools import chain

import datasets
import evaluate
import torch
from datasets import load_dataset

import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from transformers.testing_utils import CaptureLogger
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import check_min_version
from transformers.utils.versions import require_version

check_min_version("4.50.0")
require_version("datasets>=2")
logger = logging.getLogger(__name__)


@dataclass
class Data:
    rows: int = field(default=16, metadata={"help": "how many"})


def main():
    parser = HfArgumentParser((Data, TrainingArguments))
    data, training = parser.parse_args_into_dataclasses(["--use_cpu", "--ddp_backend=gloo", "--output_dir=out"])
    set_seed(training.seed)
    import one_step

    one_step.train(training.process_index, logs=training.should_log, draw=torch.rand(1).item())


if __name__ == "__main__":
    main()
