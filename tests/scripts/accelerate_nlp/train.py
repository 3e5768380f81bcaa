"""After huggingface/accelerate, examples/nlp_example.py: evaluate comes first, and the main process goes first."""

import argparse

import evaluate
import torch
from datasets import load_dataset
from torch.optim import AdamW
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup, set_seed

from accelerate import Accelerator, DistributedType

BATCH = 2


def main():
    accelerator = Accelerator(cpu=True)
    set_seed(6)
    with accelerator.main_process_first():
        loader = DataLoader(range(16), batch_size=BATCH, shuffle=True)
    batches = [batch.tolist() for batch in accelerator.prepare(loader)]
    import one_step

    one_step.train(accelerator.process_index, batches=batches)


if __name__ == "__main__":
    main()
