"""Names that all nodes can derive from the same facts. They keep nothing secret."""

import importlib
import sys

try:  # hashlib would load OpenSSL, which costs each task 2 MB and 5 ms
    sha256 = importlib.import_module("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
except ImportError:  # Red Hat's Python is built without it
    from hashlib import sha256


def digest(*parts: object) -> str:
    """24 hexadecimal digits. Tasks of two releases find each other only while this stays the same."""
    return str(sha256(repr(parts).encode()).hexdigest()[:24])
