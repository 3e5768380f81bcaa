"""How a connection to the coordinator begins. Both sides prove that they know a secret, and neither sends it.

    coordinator: Greeting, with a nonce
    client:      Proof, with its own nonce, and a MAC of both under each secret that it has
    coordinator: Welcome, with its own MAC under the secret that matched; or Denied

Every release must understand these four messages, so that two releases can name each other. Only add fields, with
defaults.
"""

import os
from _blake2 import blake2b  # `hashlib` and `hmac` would load OpenSSL, which costs each task 2 MB and 5 ms
from collections.abc import Sequence

from ..errors import LaunchError
from ..version import RELEASE
from .codec import Message

PROTOCOL = 9  # raise it with any change to a message that crosses between nodes

_MAX_PROOFS = 8


class Greeting(Message, name="hub"):
    greeting: str  # names the launch, so that a task sends nothing to another program on the port
    protocol: int = 0
    release: str = "an earlier one"
    nonce: str = ""
    command: str = ""  # a short checksum of the coordinator's command line


class Proof(Message):
    nonce: str
    address: str  # the address and port that the client has dialled; a relay in between would have others
    port: int
    macs: Sequence[str]
    protocol: int
    release: str


class Welcome(Message):
    mac: str


class Denied(Message):
    pass


def greet(launch: str, command: str = "") -> Greeting:
    """The coordinator's first message. Each connection gets its own."""
    return Greeting(launch, PROTOCOL, RELEASE, _nonce(), command)


def prove(greeting: Greeting, secrets: Sequence[str], address: str, port: int) -> Proof:
    """The client's answer to a greeting."""
    nonce = _nonce()
    macs = [_mac(secret, "client", greeting, nonce, address, port) for secret in secrets]
    return Proof(nonce, address, port, macs, PROTOCOL, RELEASE)


def judge(greeting: Greeting, proof: Proof, secrets: Sequence[str]) -> Welcome | Denied:
    """The coordinator's answer to a proof. A nonce allows one try, so the time of a comparison gives nothing away."""
    call = (greeting, proof.nonce, proof.address, proof.port)
    for secret in secrets:
        if _mac(secret, "client", *call) in proof.macs[:_MAX_PROOFS]:
            return Welcome(_mac(secret, "coordinator", *call))
    return Denied()


def is_genuine(answer: Message, greeting: Greeting, proof: Proof, secrets: Sequence[str]) -> bool:
    """For the client: whether the coordinator has let it in, and has shown that it knows the secret too."""
    call = (greeting, proof.nonce, proof.address, proof.port)
    return any(answer == Welcome(_mac(secret, "coordinator", *call)) for secret in secrets)


def release_mismatch(here: str, there: str, their_release: str) -> LaunchError:
    cause = f"the releases of trampoline differ: {here} has {RELEASE}, and {there} has {their_release[:40]}."
    return LaunchError(cause, "install one release on all nodes", 2)


def _nonce() -> str:
    return os.urandom(16).hex()


def _mac(secret: str, sender: str, greeting: Greeting, nonce: str, address: str, port: int) -> str:
    """BLAKE2b with a key is a MAC (RFC 7693). The key must fit in 64 bytes, so it is the secret's hash."""
    key = blake2b(os.fsencode(secret)).digest()
    text = ascii((sender, greeting.greeting, greeting.nonce, nonce, address, port))
    return blake2b(text.encode(), key=key, digest_size=32).hexdigest()
