"""One installation for a whole site, as docs/sites.md shows it. Users' environments have torch, and no wrapper."""

import os
import re
import shutil
import subprocess
import sys
from glob import glob

import pytest
from harness import BIN, ROOT, SYSTEM_PATH, TRAIN, platform

MANUAL = (ROOT / "docs" / "sites.md").read_text()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("the site's installation needs micromamba")
    directory = tmp_path_factory.mktemp("site")
    leave_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, directory / "source", ignore=leave_out)
    command = [directory / "source/examples/site/install", directory / "trampoline", sys.executable]
    subprocess.run(command, check=True, timeout=600)
    shutil.rmtree(directory / "source")
    return directory / "trampoline"


def in_the_manual(start, prefix):
    """Its one line that begins so, for this installation and for nodes without GPUs."""
    (line,) = re.findall(rf"(?m)^    ({start}.*)$", MANUAL.replace("\\\n", ""))
    return line.replace("/opt/trampoline", str(prefix)).replace("--nproc-per-node gpu", "--nproc-per-node 2")


@pytest.mark.parametrize("tool", ["lmod", "environment-modules"])
def test_the_module_file(cluster, check_weights, prefix, tool):
    assert (ROOT / "examples/site/modulefile").read_text() in MANUAL.replace("\n    ", "\n")
    shutil.copy(TRAIN, cluster.directory)
    own = platform("oldest")  # another release of Python than the wrapper's
    result = cluster.run(
        f"""
        . {next(platform(tool).glob("**/init/bash"))}
        PATH={own}/bin:$PATH
        {in_the_manual("module use", prefix)}
        {in_the_manual("module load", prefix)}
        set -e
        srun -N2 -n2 trampoline check >check
        srun -N2 -n2 trampoline --nproc-per-node 2 train.py --save weights.pt
        """,
        240,
        PATH=SYSTEM_PATH,
    )
    check_weights(cluster, result.quiet().out, 4)
    assert re.search(rf"interface +ib0,eth0 +{prefix}/etc/trampoline.toml", cluster.read("check"))
    assert " 2.8." in cluster.read("check") and "ok: all_reduce" in cluster.read("check")


def test_a_users_pythonpath_is_for_the_program_alone(cluster, prefix):
    cluster.write("mine/click.py", "MINE = True")
    cluster.program("import click, torch; show(mine=click.MINE, python=sys.executable)")
    result = cluster.run(f"srun -N2 -n2 {prefix}/bin/trampoline p.py", PYTHONPATH="mine")
    assert result.quiet().column("mine") == [True] * 2 and result.column("python") == [f"{BIN}/python3"] * 2
    assert glob(f"{prefix}/env/lib/*/site-packages/trampoline/boot/__pycache__/*{sys.implementation.cache_tag}.pyc")


def test_a_container_whose_image_lacks_the_wrapper(cluster, check_weights, prefix):
    shutil.copy(TRAIN, cluster.directory)
    os.symlink(platform("trixie"), cluster.directory / "image.sif")  # a directory serves as an image
    variables = {"PATH": f"{platform('apptainer')}/bin:{SYSTEM_PATH}", "APPTAINER_NO_PRIVS": "1"}
    line = in_the_manual("srun apptainer", prefix)
    result = cluster.run(f"sbatch -W -N2 -o out -e err --wrap '{line} --save weights.pt'", 240, **variables)
    assert result.status == 0 and "trampoline:" not in cluster.read("err"), cluster.read("err")
    check_weights(cluster, cluster.read("out"), 4)
