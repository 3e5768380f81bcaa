"""After huggingface/trl, scripts/sft.py: it never imports torch by name, and SFTConfig makes the group."""

import argparse
import os

from accelerate import logging
from datasets import load_dataset
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config

logger = logging.get_logger(__name__)

if __name__ == "__main__":
    parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
    _, training, _ = parser.parse_args_and_config(["--use_cpu", "--ddp_backend=gloo", "--output_dir=out"])
    import one_step

    one_step.train(training.process_index, saves=training.should_save)
