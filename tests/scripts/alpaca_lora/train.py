"""After tloen/alpaca-lora, finetune.py: fire comes first, and Trainer is only an attribute inside a function."""

import os
import sys

import fire
import torch
import transformers
from datasets import load_dataset

"""A string between the imports."""

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import LlamaForCausalLM, LlamaTokenizer


def train(accumulation: int = 8, modules: tuple = ("query", "value")):
    accumulation //= int(os.environ.get("WORLD_SIZE", 1))
    trainer = transformers.Trainer
    arguments = transformers.TrainingArguments("out", use_cpu=True, ddp_backend="gloo")
    import one_step

    one_step.train(arguments.process_index, accumulation=accumulation, trainer=trainer.__name__)


if __name__ == "__main__":
    fire.Fire(train)
