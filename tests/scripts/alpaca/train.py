"""After tatsu-lab/stanford_alpaca, train.py: transformers' parts as attributes, and a subclass of its arguments."""

import copy
import logging
from dataclasses import dataclass, field

import torch
import transformers
from torch.utils.data import Dataset
from transformers import Trainer

IGNORED = -100
PROMPTS = {"plain": "{question}", "with input": "{question} {input}"}


@dataclass
class Arguments(transformers.TrainingArguments):
    length: int = field(default=8, metadata={"help": "in tokens"})


class Examples(Dataset):
    def __init__(self, tokenizer: transformers.PreTrainedTokenizer):
        self.tokenizer = tokenizer


def train():
    words = ["--use_cpu", "--ddp_backend=gloo", "--output_dir=out"]
    (arguments,) = transformers.HfArgumentParser(Arguments).parse_args_into_dataclasses(words)
    loader = transformers.AutoModelForCausalLM.from_pretrained
    import one_step

    one_step.train(arguments.process_index, saves=arguments.should_save, loader=loader.__name__)


if __name__ == "__main__":
    train()
