"""Programs that begin as public scripts do, under torchrun and under the wrapper. tests/scripts has them."""

import pytest
from harness import ROOT, platform

SCRIPTS = ROOT / "tests" / "scripts"


def run(job, line):
    return job.run(f"PATH={platform('scripts')}/bin:$PATH; {line}", 400, PYTHONPATH=str(SCRIPTS)).ok()


@pytest.mark.parametrize("script", sorted(path.parent.name for path in SCRIPTS.glob("*/train.py")))
@pytest.mark.sample(4)
def test_as_under_torchrun(job, script):
    line = f"--standalone --nproc-per-node 2 {SCRIPTS}/{script}/train.py"
    expected = run(job, f"python -m torch.distributed.run {line}")
    result = run(job, f"python -m trampoline -v {line}")
    assert expected.column("shard") == [0, 1] and result.rows == expected.rows
    assert "the ranks share" in result.said and "fewer imports" not in result.said and "warning" not in result.said


TRAINER = """
import datasets
import torch
from kit import show
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
rows = [[index, index + 1, index + 2] for index in range(12)]
data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1, eos_token_id=0))
options = dict(use_cpu=True, ddp_backend="gloo", max_steps=2, per_device_train_batch_size=1, disable_tqdm=True)
trainer = Trainer(model, TrainingArguments("out", save_strategy="no", report_to=[], **options), train_dataset=data)
trainer.remove_callback(type(trainer.callback_handler.callbacks[-1]))
steps = trainer.train().global_step
show(steps=steps, size=trainer.args.world_size, weights=sum(one.sum().item() for one in model.parameters()))
"""


def test_datasets_and_trainer_on_three_nodes(cluster):
    cluster.write("p.py", TRAINER)
    forked = run(cluster, "srun -N3 --ntasks-per-node=1 python -m trampoline -v --nproc-per-node 2 p.py")
    assert forked.said.count("the ranks share datasets, torch, transformers") == 3
    assert forked.column("size") == [6] * 6 and forked.column("steps") == [2] * 6
    assert len(set(forked.column("weights"))) == 1
    assert run(cluster, "srun -N3 -n6 python -m trampoline -- python p.py").rows == forked.rows
