"""GPU masks, and the CPUs near each GPU. Nothing here starts a GPU runtime."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from ..system.files import read_text

CUDA, HIP, ROCR, ZE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
MASKS = (HIP, CUDA, ROCR, ZE)  # the first that is set numbers the program's devices


def entries(mask: str) -> list[str]:
    """The entries of a mask. It ends at its first invalid one, so "" and "-1" show no GPU."""
    found = []
    for entry in map(str.strip, mask.split(",")):
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?|(GPU|MIG)-\S+", entry):
            break
        found.append(entry)
    return found


def in_effect(env: Mapping[str, str], root: str = "/") -> dict[str, str]:
    """The masks that are set, in the order of MASKS. On NVIDIA's GPUs, only CUDA's has any effect."""
    return {name: env[name] for name in ([CUDA] if _nvidia(root) else MASKS) if name in env}


def visible(env: Mapping[str, str], root: str = "/") -> list[str] | None:
    """The entries that stand for a GPU, as torch reads them. None where no mask is set."""
    masks = in_effect(env, root)
    if not masks:
        return None
    found, nvidia = entries(next(iter(masks.values()))), _nvidia(root)
    if len(set(found)) < len(found):
        return []
    if found and found[0].startswith("MIG-"):
        return list(takewhile(lambda entry: entry.startswith("MIG-"), found))
    if nvidia:
        alike = takewhile(lambda entry: entry.isdigit() == found[0].isdigit(), found)
        return list(takewhile(lambda entry: _pick(nvidia, entry), alike))
    installed = len(_amd(root))
    return list(takewhile(lambda entry: not (installed and entry.isdigit() and int(entry) >= installed), found))


def own_mig_device(env: Mapping[str, str], slot: int) -> dict[str, str]:
    """A mask with this rank's MIG device alone, where there are several. CUDA shows a process only the first."""
    found = entries(env.get(CUDA, ""))
    return {CUDA: found[slot % len(found)]} if len(found) > 1 and found[0].startswith("MIG-") else {}


def signature(env: Mapping[str, str], root: str = "/") -> str:
    """A text that tasks on one node have in common if they see the same GPUs. Under cgroups, masks do not show that."""
    env = in_effect(env, root)
    masks = (",".join(entries(env[name])) if name in env else "all" for name in MASKS)
    return ";".join([*masks, *(uuid for uuid, _ in _listed(env, root))])


def count(env: Mapping[str, str], root: str = "/") -> int | None:
    """How many GPUs the program will see. None where there may be some that only torch can count."""
    mask, installed = visible(env, root), len(_nvidia(root) or _amd(root))
    if mask is not None:
        return len(mask)
    drivers = any(os.path.exists(f"{root}/dev/{name}") for name in ("nvidiactl", "dri", "dxg", "accel"))
    return installed or (None if drivers else 0)


def count_working(env: Mapping[str, str]) -> int:
    """How many of this task's NVIDIA or AMD GPUs the kernel lists just now."""
    return len(_listed(env, "/"))


def has_any(env: Mapping[str, str]) -> bool:
    """Whether the kernel lists an NVIDIA or AMD GPU that the masks leave visible."""
    return bool((_nvidia("/") or _amd("/")) and count(env))


def count_with_torch(interpreter: Sequence[str]) -> int:
    """Asks the program's own torch how many GPUs there are, in another process."""
    import subprocess

    code = "import torch; print(torch.accelerator.device_count())"
    answer = subprocess.run([*interpreter, "-c", code], stdin=subprocess.DEVNULL, capture_output=True).stdout.split()
    return int(answer[-1]) if answer and answer[-1].isdigit() else 0


def narrow(env: Mapping[str, str], slot: int) -> dict[str, str]:
    """Masks that show this rank's GPU alone. ROCR's stays, because the others count within it."""
    env = in_effect(env)
    masks = {name: entries(env[name]) for name in (HIP, CUDA, ZE) if name in env}
    narrowed = {name: found[slot % len(found)] for name, found in masks.items() if found}
    if count := len(entries(env.get(ROCR, ""))):  # beside ROCR's, torch reads HIP's and not CUDA's
        return {HIP: narrowed.get(CUDA, str(slot % count)), **narrowed}
    return narrowed if masks else {CUDA: str(slot), ZE: str(slot)}


def stacking(env: Mapping[str, str]) -> str:
    """On AMD, the warning for two masks that together leave no GPU."""
    name = HIP if HIP in env else CUDA
    outer, inner = entries(env.get(ROCR, "")), entries(env.get(name, ""))
    if not (outer and inner and inner[0].isdigit() and int(inner[0]) >= len(outer)):
        return ""
    return (
        f"{ROCR}={env[ROCR]} and {name}={env[name]} stack and leave no GPU: the second counts within the first.\n"
        f"fix: unset {name}"
    )


def nearby_cpus(env: Mapping[str, str], root: str = "/") -> list[str]:
    """For each visible NVIDIA or AMD GPU, the kernel's list of the CPUs near it."""
    return [cpus for _, cpus in _listed(env, root)]


def _listed(env: Mapping[str, str], root: str) -> list[tuple[str, str]]:
    """The UUID and CPUs of each GPU that the masks leave, in the program's order."""
    nvidia = _nvidia(root)
    gpus = nvidia or _amd(root)
    for name in [CUDA] if nvidia else [ROCR, HIP if HIP in env else CUDA]:
        if name in env:
            chosen = [_pick(gpus, entry) for entry in entries(env[name])]
            gpus = [gpu for gpu in takewhile(bool, chosen) if gpu]
    return gpus


def _pick(gpus: list[tuple[str, str]], entry: str) -> tuple[str, str] | None:
    """The GPU that one entry of a mask names: by its index, or by the start of its UUID."""
    if entry.isdigit():
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    matches = [gpu for gpu in gpus if gpu[0].startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _nvidia(root: str) -> list[tuple[str, str]]:
    """Each GPU's UUID and CPUs, in PCI order."""
    gpus = []
    for bus in sorted(_listing(f"{root}/proc/driver/nvidia/gpus")):
        text = read_text(f"{root}/proc/driver/nvidia/gpus/{bus}/information")
        facts = dict(re.findall(r"(?m)^([\w ]+):[ \t]*(\S*)", text))
        if _is_allowed(f"{root}/dev/nvidia{facts.get('Device Minor')}"):
            cpus = read_text(f"{root}/sys/bus/pci/devices/{bus.lower()}/local_cpulist")
            gpus.append((facts.get("GPU UUID", ""), cpus))
    return gpus


def _amd(root: str) -> list[tuple[str, str]]:
    gpus = []
    nodes = f"{root}/sys/class/kfd/kfd/topology/nodes"
    for node in sorted(_listing(nodes), key=int):
        facts = dict(re.findall(r"(\w+) (\d+)", read_text(f"{nodes}/{node}/properties")))
        render = f"renderD{facts.get('drm_render_minor')}"
        if _is_allowed(f"{root}/dev/dri/{render}"):
            cpus = read_text(f"{root}/sys/class/drm/{render}/device/local_cpulist")
            gpus.append((f"GPU-{int(facts.get('unique_id', 0)):016x}", cpus))
    return gpus


def _listing(directory: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(directory)
    return []


def _is_allowed(device: str) -> bool:
    """Whether this process may use a device. A cgroup hides a GPU by refusing access to its file."""
    return os.access(device, os.R_OK)
