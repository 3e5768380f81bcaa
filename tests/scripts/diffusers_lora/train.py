"""After huggingface/diffusers, train_text_to_image_lora.py: most of Hugging Face's libraries, and an Accelerator."""

import argparse
import logging
import os
import random
from pathlib import Path

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers
from accelerate import Accelerator
from accelerate.logging import get_logger
from accelerate.utils import ProjectConfiguration, set_seed
from datasets import load_dataset
from huggingface_hub import create_repo, upload_folder
from packaging import version
from peft import LoraConfig
from torchvision import transforms
from tqdm.auto import tqdm
from transformers import CLIPTextModel, CLIPTokenizer

import diffusers
from diffusers import AutoencoderKL, DDPMScheduler, DiffusionPipeline, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import compute_snr
from diffusers.utils import check_min_version, is_wandb_available

if is_wandb_available():
    import wandb

check_min_version("0.22.0")
logger = get_logger(__name__, log_level="INFO")


def main():
    accelerator = Accelerator(cpu=True)
    set_seed(2, device_specific=True)
    import one_step

    one_step.train(accelerator.process_index, is_main=accelerator.is_main_process, draw=random.random())


if __name__ == "__main__":
    main()
