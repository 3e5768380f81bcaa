"""Runs a command as the account `nobody`, with a home of its own. Call it as root, under `unshare --mount`.

This Python, the checkout and the working directory may lie below directories that only root can enter. Each of those
is covered with an open one, into which only the needed paths are mounted again.
"""

import os
import subprocess
import sys
from pathlib import Path

NOBODY = 65534

needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[2], Path.cwd())}
handles = {path: os.open(path, os.O_RDONLY) for path in needed}
for path in sorted(needed):
    if closed := next((parent for parent in reversed(path.parents) if not parent.stat().st_mode & 1), None):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", closed], check=True)
    if not path.exists():
        path.mkdir(parents=True)
        source = f"/proc/{os.getpid()}/fd/{handles[path]}"
        subprocess.run(["mount", "--no-canonicalize", "--bind", source, path], check=True)
home = Path("nobody").absolute()
home.mkdir(exist_ok=True)
os.chown(home, NOBODY, NOBODY)
os.chmod(".", 0o1777)
os.setgroups([])
os.setgid(NOBODY)
os.setuid(NOBODY)
os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, "HOME": str(home)})
