"""Noticing SIGURG, by which a user asks for the stacks, with a handler that does nothing.

A handler that read the stack could crash the rank, and one written in Python would not run inside a collective. So the
handler is a harmless function of libc's, which the kernel takes off again when it delivers the signal. That shows.
"""

import ctypes

from .stdlib import signal

_SA_RESTART = 0x10000000
_SA_RESETHAND = 0x80000000


class _SigAction(ctypes.Structure):
    _fields_ = [
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    ]


class StackRequests:
    """Making it sets the handler, unless the signal is ignored or has one. A program's own handler replaces it."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._do_nothing = ctypes.cast(self._libc.getpid, ctypes.c_void_p).value
        self._set_if_default()

    def take(self) -> bool:
        """Whether the signal has come since the last call."""
        return self._set_if_default()

    def _set_if_default(self) -> bool:
        """Returns whether the kernel has taken the handler off. That keeps its flags, unlike a program's reset."""
        current = _SigAction()
        if self._libc.sigaction(signal.SIGURG, None, ctypes.byref(current)) != 0 or current.handler:
            return False
        once = _SigAction(handler=self._do_nothing, flags=_SA_RESTART | _SA_RESETHAND)
        self._libc.sigaction(signal.SIGURG, ctypes.byref(once), None)
        return bool(current.flags & _SA_RESETHAND)
