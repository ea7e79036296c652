"""The page for whoever approves the package lists what the code patches, and nothing else."""

import ast
import re
import subprocess
import sys
from fnmatch import fnmatchcase

import pytest

from spanner_retry._core.client.classes import PRIVATE_NAMES

from .test_docs import PAGES, ROOT

PAGE = PAGES["approving.md"].read_text()
# A call of one of these changes the process. The page names the function.
PROCESS_WIDE = {
    "atexit.register",
    "os.register_at_fork",
    "signal.signal",
    "sys.addaudithook",
    "sys.meta_path",
    "sys.path_hooks",
    "sys.setprofile",
    "sys.settrace",
}
# The installers are asked in a new process, since a test may have added patches to ours.
ASK_THE_INSTALLERS = """
import gc, spanner_retry.django._guard
from spanner_retry._core.runtime.patches import Installer
for installer in [each for each in gc.get_objects() if type(each) is Installer]:
    for patch in installer._patches:
        for name in [patch.class_name] if patch.class_name else patch.names.split():
            print(f"{patch.module}.{name}")
"""


def run(script):
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def dotted_names(text):
    return set(re.findall(r"`([a-z]\w*\.[\w.*]+)`", text))


def listed():
    """Return the names in the table's middle column, and those in the guard's list."""
    table, guards = section("What we patch").split("\n### ")
    cells = [row.split("|")[2] for row in table.splitlines() if row.startswith("| ")]
    return dotted_names(" ".join(cells) + guards[guards.index("\n- ") :])


def patched_directly(source):
    """Find what a module patches or listens to without an `Installer`."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and not node.level
        for alias in node.names
    }

    def full_name(node):
        first, dot, rest = ast.unparse(node).partition(".")
        return imported[first] + dot + rest if first in imported else None

    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node) in PROCESS_WIDE:
            yield ast.unparse(node)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield full_name(node.value)
        elif isinstance(node, ast.Call) and node.args:
            called = ast.unparse(node.func).rpartition(".")[2]
            if called in ("wrap_once", "setattr", "listen", "listens_for"):
                yield full_name(node.args[0])
            elif called == "connect" and isinstance(node.func, ast.Attribute):
                yield full_name(node.func.value)


@pytest.fixture(scope="module")
def patched():
    pytest.importorskip("django")
    sources = [path.read_text() for path in ROOT.glob("spanner_retry/**/*.py")]
    direct = {name for source in sources for name in patched_directly(source) if name}
    return direct | run(ASK_THE_INSTALLERS)


def test_each_patch_is_on_the_page(patched):
    patterns = listed()
    assert {name for name in patched if not any(fnmatchcase(name, p) for p in patterns)} == set()


def test_each_patch_on_the_page_is_in_the_code(patched):
    assert {p for p in listed() if not any(fnmatchcase(name, p) for name in patched)} == set()


def test_an_import_wraps_nothing_and_an_unguarded_call_only_follows_threads():
    script = """
import builtins, socket, threading
def targets():
    return {"open": builtins.open, "send": socket.socket.send, "start": threading.Thread.start}
def report(step):
    print(*[f"{step}:{name}" for name, now in targets().items() if now is not before[name]])
before = targets()
from spanner_retry import RetryPolicy, run_with_retry
from spanner_retry.testing import FakeDatabase
report("import")
run_with_retry(FakeDatabase(), lambda txn: None, policy=RetryPolicy(side_effects="off"))
report("off")
run_with_retry(FakeDatabase(), lambda txn: None)
report("on")
"""
    assert run(script) == {"off:start", "on:start", "on:open", "on:send"}


def test_the_page_has_the_private_names_that_are_checked():
    rows = re.findall(r"^\| (.+) \| (`.+`) \|$", section("Private names of the client"), re.M)
    assert {kind: tuple(re.findall(r"\w+", names)) for kind, names in rows} == PRIVATE_NAMES
