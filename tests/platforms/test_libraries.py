"""Each library that the template may share has the same state in a forked rank as in a fresh one."""

from fnmatch import fnmatch

import pytest
from harness import PROGRAMS, platform

from trampoline.boot.source.libraries import IN_EACH_RANK, SHARED

# What scripts take from the libraries that load their parts late.
PARTS = {
    "torch": "import torch.distributed.checkpoint, torch.distributed.fsdp, torch.utils.tensorboard, torch._dynamo",
    "scipy": "import scipy.linalg, scipy.ndimage, scipy.optimize, scipy.signal, scipy.stats",
    "pyarrow": "import pyarrow.parquet",
    "sklearn": "import sklearn.metrics, sklearn.model_selection",
    "transformers": "from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, pipeline",
    "trl": "from trl import DPOTrainer, GRPOTrainer, SFTTrainer",
    "diffusers": "from diffusers import AutoencoderKL, DiffusionPipeline, UNet2DConditionModel",
    "huggingface_hub": "from huggingface_hub import HfApi",
    "torchdata": "import torchdata.stateful_dataloader",
    "pycocotools": "import pycocotools.coco, pycocotools.cocoeval",
    "PIL": "import PIL.Image",
    "matplotlib": "import matplotlib.pyplot",
    "wandb": "from wandb import init",
    "tqdm": "import tqdm.auto",
    "rich": "import rich.console, rich.logging, rich.progress",
    "pydantic": "from pydantic import BaseModel",
}

# These differ in a forked rank, to no effect.
HARMLESS = (
    *("*.SESSION_ID", "*_KEY", "sympy.*_base_dummy_index"),  # random, and of use within one process only
    *("*.HfFileSystem._latest", "filelock.*", "joblib._multiprocessing_helpers.*"),  # they look out for a fork
    *("torch.cuda._queued_calls.*", "numpy.f2py.*"),  # the stack and the time of the import
)


def is_harmless(path):
    return any(fnmatch(path, pattern) for pattern in HARMLESS)


def differences(job, libraries):
    imports = [f"import {name}\n{PARTS.get(name, '')}\n" for name in dict.fromkeys([*libraries, "torch"])]
    job.write("p.py", "".join(imports) + (PROGRAMS / "library_state.py").read_text())
    line = (
        f"{platform('scripts')}/bin/python -m trampoline -v --nproc-per-node 2 --max-restarts 1 --resume-args=--resume"
    )
    job.run(f"{line} $FLAGS p.py", 400, FLAGS="--no-preload", PYTHONHASHSEED="0").ok()
    said = job.run(f"{line} p.py", 400, FLAGS="", PYTHONHASHSEED="0").ok().said
    (shared,) = (line.replace(",", "").split() for line in said.splitlines() if "the ranks share" in line)
    assert set(libraries) - set(IN_EACH_RANK) <= set(shared) and "fewer imports" not in said, said
    states = [job.report(name) for name in ("fresh-0", "fresh-1", "forked-0", "forked-1")]
    assert states[0]["settings"] == [False, "highest", "torch.float32"]  # or a script's own could be overruled
    assert len(common := set.intersection(*map(set, states))) > 0.95 * len(states[0]) > 10_000
    values = ((path, *(state[path] for state in states)) for path in common)
    found = {path: (a, b, c, d) for path, a, b, c, d in values if (c == d if a != b else not a == c == d)}
    return {path: seen for path, seen in found.items() if not is_harmless(path)}


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.full)])
def test_every_listed_library(job, order):
    """lightning_fabric comes with pytorch_lightning."""
    libraries = [*SHARED[::order], *(name for name in IN_EACH_RANK if name != "lightning_fabric")]
    assert differences(job, libraries) == {}


def test_the_comparison_finds_a_library_that_is_not_safe(job):
    text = "import multiprocessing, sys, uuid\nID, ARGS, LOCK = uuid.uuid4(), sys.argv[-1], multiprocessing.Lock()"
    job.write("site-packages/fire.py", text)
    job.gpus = {**job.gpus, "PYTHONPATH": str(job.directory / "site-packages")}
    assert set(differences(job, ["fire"])) == {"fire.ID", "fire.ARGS", "fire.LOCK._semlock"}
