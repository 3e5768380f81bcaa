"""What the wrapper knows of installed libraries. docs/torchrun.md and docs/programs.md point here."""

import sys

from .modules import package_of

# The template may import these. tests/platforms/test_libraries.py compares each in a forked rank and in a fresh one.
SHARED = (
    *("torch", "torchvision", "torchaudio", "torchdata", "functorch", "triton", "einops", "timm", "fairscale"),
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "sympy", "networkx", "h5py", "joblib"),
    *("transformers", "datasets", "evaluate", "accelerate", "peft", "trl", "diffusers"),
    *("huggingface_hub", "safetensors", "tokenizers", "sentencepiece", "tiktoken", "webdataset"),
    *("PIL", "cv2", "pycocotools", "matplotlib", "seaborn"),
    *("wandb", "tensorboard", "tqdm", "rich", "termcolor"),
    *("hydra", "omegaconf", "yaml", "click", "typer", "tyro", "fire", "pydantic", "rootutils", "dotenv"),
    *("fsspec", "filelock", "requests", "psutil", "regex", "jinja2", "packaging", "typing_extensions"),
)

# These look through the environment as they load, but only for names of their own.
SCAN_ENVIRONMENT = ("diffusers", "fsspec", "networkx", "tqdm")

# These read the rank as they load, and change no other import. Each rank imports them, and the template what they do.
_BELOW_TORCHMETRICS = (
    *("torch", "scipy.signal", "matplotlib.pyplot", "torchvision"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
)
_BELOW_FABRIC = ("torch", "torch._dynamo", "torch.distributed.fsdp", "fsspec", "yaml")
_BELOW_LIGHTNING = (*_BELOW_FABRIC, *_BELOW_TORCHMETRICS, "rich.progress", "tqdm.auto")
IN_EACH_RANK = {
    "torchmetrics": _BELOW_TORCHMETRICS,
    "lightning": _BELOW_LIGHTNING,
    "pytorch_lightning": _BELOW_LIGHTNING,
    "lightning_fabric": _BELOW_FABRIC,
}

# These call `init_process_group` for the program. Where names follow, only where the file has one of them.
FRAMEWORKS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("accelerate", "trl", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed"), ()),
    **dict.fromkeys(("megatron", "torchtitan", "torchtune", "colossalai", "composer", "ignite", "fairseq"), ()),
    **dict.fromkeys(("mmengine", "detectron2", "ultralytics", "speechbrain", "vllm", "sglang"), ()),
    "transformers": ("Trainer", "TrainingArguments", "Seq2SeqTrainer", "Seq2SeqTrainingArguments", "tp_plan"),
    "timm": ("init_distributed_device", "init_distributed_device_so"),
}


def is_shared(module: str) -> bool:
    return package_of(module) in SHARED or package_of(module) in sys.stdlib_module_names
