"""MASTER_ADDR and MASTER_PORT, where the user has chosen them."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..launchers.identity import number
from ..options import Options
from ..system import network


@dataclass(frozen=True)
class Master:
    host: str | None
    port: int | None


def users_master(options: Options, env: Mapping[str, str]) -> Master:
    """The address and port that the user has fixed for rank 0, by a flag or else by a variable."""
    host, port = None, None
    if options.rdzv_endpoint and options.rdzv_backend in (None, "static"):
        host, port = network.split_endpoint(options.rdzv_endpoint)
    port = port or options.master_port
    if not port and env.get("MASTER_PORT", "").strip():
        port = number(env, "MASTER_PORT", 1, 65535)
    return Master(host or env.get("MASTER_ADDR", "").strip() or None, port)
