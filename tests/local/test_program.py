"""A wrapped program sees and does what it would without the wrapper."""

import py_compile
import re
import sys
import zipapp

import pytest
from harness import BIN

PROBE = """
import __main__, faulthandler, gc, json, os, signal, sys, threading
try:
    children = os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    children = None
print(json.dumps({
    "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "executable": sys.executable,
    "flags": repr(sys.flags), "warn": sys.warnoptions, "x": sys._xoptions,
    "main": {name: type(value).__name__ for name, value in vars(__main__).items() if name.startswith("__")},
    "is_main": vars(__main__) is globals(), "name": __name__, "package": __package__,
    "file": globals().get("__file__"), "spec": __spec__ and __spec__.name, "stdin": sys.stdin.read(),
    "signals": [repr(signal.getsignal(number)) for number in range(1, 32)],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), "children": children,
    "gc": gc.isenabled(), "faulthandler": faulthandler.is_enabled(), "threads": threading.active_count(),
    "hook": sys.excepthook is sys.__excepthook__, "same_pid": os.environ["SHELL_PID"] == str(os.getpid()),
}))
"""

FORMS = [
    "python probe.py a 'b c' '' --flag -- -c",
    "python sub/../probe.py",
    "python link.py",
    "python -- probe.py -u",
    "python -uB -Wignore -W error::FutureWarning -X utf8 -OO probe.py",
    "python -I probe.py",
    "python -S -E -s probe.py",
    "python -X dev probe.py",
    "python --check-hash-based-pycs never probe.py",
    "python -x skipped.py",
    "python compiled.pyc",
    "python sub x",
    "python -I sub",
    "python app.pyz x",
    "python -m probe -m",
    "python -umsub x",
    "python -m sub.inner",
    'python -c "$(cat probe.py)" x',
    "python - x <probe.py",
    "python <probe.py",
    "python probe.py <<<typed",
    "./direct x",
    "./by-env x",
    "./by-env-s x",
    "./by-pip x",
    "on-path x",
    "other/bin/python -s probe.py",
]

ENDINGS = [
    "def f():\n    raise ValueError('no')\nf()",
    "try:\n    {}[1]\nexcept KeyError as error:\n    raise OSError from error",
    "import sys; sys.exit(3)",
    "import sys; sys.exit(256)",
    "import sys; sys.exit(-1)",
    "import sys; sys.exit('a message')",
    "import os; os._exit(7)",
    "raise KeyboardInterrupt",
    "import os, signal; os.kill(os.getpid(), signal.SIGTERM)",
    "import os; os.kill(os.getpid(), 9)",
    "import ctypes; ctypes.string_at(0)",
    "import os; os.abort()",
    "def broken(:",
    "import sys; sys.excepthook = lambda *info: print('hook', info[2].tb_frame.f_code.co_name); 1 / 0",
    "import os; os.execlp('sh', 'sh', '-c', 'exit 5')",
    "import os, sys\nif os.fork() == 0:\n    sys.exit(4)\nprint(os.wait()[1])",
    "import warnings; warnings.warn('careful')",
]


def compare(job, form, wrapper="trampoline --no-dist-init --"):
    def run(prefix):
        result = job.run(f"bash -c 'export SHELL_PID=$$; PATH=$PATH:bin; exec {prefix} \"$@\"' - {form}; exit $?")
        result.err = re.sub(r"bash: line \d+: +\d+ .*\n", "", result.err)  # the shell's own words
        return result

    plain, wrapped = run("env"), run(wrapper)
    assert (wrapped.status, wrapped.rows, wrapped.out, wrapped.err) == (plain.status, plain.rows, plain.out, plain.err)
    return wrapped


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sample(6)
def test_forms(job, form):
    for name in ("probe.py", "sub/__main__.py", "sub/inner.py"):
        job.write(name, PROBE)
    job.write("skipped.py", "not python!" + PROBE)
    job.write("direct", f"#!{sys.executable} -u{PROBE}")
    job.write("bin/on-path", f"#!{sys.executable}{PROBE}")
    job.write("by-env", f"#!/usr/bin/env python3{PROBE}")
    job.write("by-env-s", f"#!/usr/bin/env -S TZ=UTC python -B -O{PROBE}")
    job.write("by-pip", f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''{PROBE}")
    (job.directory / "link.py").symlink_to("sub/inner.py")
    py_compile.compile(job.directory / "probe.py", job.directory / "compiled.pyc")
    zipapp.create_archive(job.directory / "sub", job.directory / "app.pyz")
    if "other" in form:
        job.run("python -m venv --without-pip other").ok()
    assert compare(job, form).ok().rows[0]["same_pid"]
    assert job.run(f"PATH=$PATH:bin trampoline --dry-run -- {form}").rows[0]["python"]


def test_with_the_group_started(job):
    job.write("probe.py", PROBE)
    assert compare(job, "python probe.py a", "trampoline --").ok().rows[0]["argv"] == ["probe.py", "a"]
    job.write("p.py", ENDINGS[0])
    assert "ValueError: no" in compare(job, "python p.py", "trampoline --").err


@pytest.mark.parametrize("source", ENDINGS)
def test_endings(job, source):
    job.write("p.py", f"print('before')\n{source}\n")
    compare(job, "python p.py")


@pytest.mark.parametrize(
    "form", ["python -m p", "python -m missing", "python missing.py", "python --version", "python -Z", "python bin"]
)
def test_other_failures_and_non_programs(job, form):
    job.write("p.py", ENDINGS[0])
    job.write("bin/x", "")
    compare(job, form)


def test_console_script(job):
    assert "pip" in compare(job, f"{BIN}/pip --version").ok().out


def test_spawn_and_pickle(job):
    job.write("code/beside.py", "VALUE = 7")
    job.write(
        "code/p.py",
        """
        import multiprocessing, pickle, beside

        class Answer:
            def __init__(self):
                self.value, self.made_in = beside.VALUE, __name__

        if __name__ == "__main__":
            for method in ("spawn", "forkserver", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    answer = pool.apply(Answer)
                print(type(answer) is Answer, vars(answer), pickle.dumps(answer))
        """,
    )
    assert "__mp_main__" in compare(job, "python code/p.py").ok().out


@pytest.mark.parametrize("ending", ["raise ValueError", "sys.exit(3)", "pass"])
def test_all_of_shutdown_runs(job, ending):
    job.program(f"""
        import atexit, threading
        file = open("open0", "w")
        file.write("unflushed")
        cycle = [open("cycle0", "w", buffering=1)]
        cycle.append(cycle)
        cycle[0].write("line\\n")
        threading.Thread(target=lambda: (time.sleep(2), mark("saved0"))).start()
        atexit.register(mark, "atexit0")
        def end():
            {ending}
        end()
    """)
    job.run("mpiexec -n 1 trampoline --grace 0 --report report.json -- python p.py")
    assert job.read("open0") == "unflushed" and job.read("cycle0") and job.read("saved0") and job.read("atexit0")


def test_other_commands_inherit_nothing_of_the_wrapper(job):
    assert "SigIgn" in compare(job, "grep -E 'Sig(Ign|Blk)' /proc/self/status", "trampoline").out
    assert compare(job, "ls /proc/self/fd", "trampoline").out.split() == ["0", "1", "2", "3"]
    assert compare(job, "sh -c 'echo $(cat /proc/$$/task/*/children | wc -w); exit 9'", "trampoline").status == 9
    assert job.run("trampoline sh -c 'echo ${LC_CTYPE-unset}'", LANG="C").quiet().out == "unset\n"


def test_script_without_a_shebang(job):
    job.write("plain", 'echo "$RANK $1"')
    assert job.run("trampoline ./plain x").quiet().out == "0 x\n"


def test_126_and_127(job):
    job.write("data.txt", "").chmod(0o644)
    job.write("windows", "#!/bin/sh\r\necho hello\r\n")
    (job.directory / "binary").write_bytes(b"\0\1\2")
    (job.directory / "binary").chmod(0o755)
    job.run("trampoline no-such-command").refused("command not found", status=127)
    job.run("trampoline train.py").refused("python train.py", status=127)
    job.run("trampoline ./windows").refused("interpreter", status=127)
    job.run("trampoline ./data.txt").refused("chmod", status=126)
    job.run("trampoline /tmp").refused("not an executable", status=126)
    job.run("trampoline ./binary").refused("format", status=126)


@pytest.mark.parametrize("flag", ["--dist-init", "--mpi-init"])
def test_explicit_init_needs_python(job, flag):
    job.run(f"trampoline {flag} -- bash run.sh").refused(flag, "innermost", status=2)
