"""The functions that the guard wraps, and the side effect that a call to each one has."""

import functools
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..runtime.patches import Installer, Patch, Setup
from ..runtime.wrappers import around
from ..state import sql as statements
from .watch import QUEUE_IT, Describe, Effect, Unwatched, WrappedBuiltin, watched, wrap_function

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NOT_FILES = (os.devnull, "/dev/stdout", "/dev/stderr")
_MAKE_TEMPORARY = ("tempfile", "_mkstemp_inner"), ("tempfile", "mkdtemp")
_MUTATIONS = "insert update insert_or_update replace delete send ack"
_BATCHES = {"Batch": _MUTATIONS, "MutationGroup": _MUTATIONS, "MutationGroups": "group"}
_SPANNER_WRITES = ("Commit", "BatchWrite")
OTHER_TRANSACTION = Effect(
    "a transaction on another Spanner database", "Start it from after_commit().", is_never_safe=True
)


def always(what: str, advice: str | None = None) -> Describe:
    """Describe a function that has the same effect whatever its arguments are."""
    effect = Effect(what, advice)
    return lambda *_, **__: effect


def _spanner_write(how: str) -> Effect:
    return Effect(
        f"an independent Spanner write ({how})",
        "Make the write through the callback's transaction, or start it from after_commit().",
        is_never_safe=True,
    )


# A batch or a temporary file that an attempt has made is its own to change.


def _made() -> set[object]:
    """Return the batches and temporary paths that the running attempt has made."""
    watch = watched.get()
    return set() if watch is None else watch.let_through.made


def _new_batch(batch: object, /, *_: Any, **__: Any) -> None:
    _made().add(batch)


def _mutation(batch: object, /, *_: Any, **__: Any) -> Effect | None:
    """Describe a mutation on a batch. A batch from outside would collect one for each attempt."""
    return None if batch in _made() else _spanner_write("a batch from outside the callback")


def _new_path(path: Any, *_: Any, **__: Any) -> None:
    """Note a file or a directory that is about to be made, if `tempfile` chose its name."""
    watch = watched.get()
    if watch and watch.stack().caller()[:2] in _MAKE_TEMPORARY:
        _made().add(_resolved(path))


def _resolved(path: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(path)))


def _is_temporary(path: Any) -> bool:
    """Return whether a path is, or is inside, a temporary path that the attempt has made."""
    if not _made() or isinstance(path, int):
        return False
    return not _made().isdisjoint([_resolved(path), *_resolved(path).parents])


def _changing(what: str, paths: int = 1) -> Describe:
    """Describe a function that changes the files which its first arguments name."""

    def describe(*args: Any, **kwargs: Any) -> Effect | None:
        is_plain = len(args) >= paths and all([value is None for value in kwargs.values()])
        return None if is_plain and all(map(_is_temporary, args[:paths])) else Effect(what)

    return describe


@around
def _sparing_temporary_trees(rmtree: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap `shutil.rmtree`, whose own calls name each file by a descriptor and not by its path."""
    with Unwatched() if _is_temporary(path) else nullcontext():
        rmtree(path, *args, **kwargs)


def _opening(file: Any, writes: object) -> Effect | None:
    """Describe the opening of a file, which is an effect only if the file may be written."""
    harmless = not writes or isinstance(file, int) or os.fsdecode(file) in _NOT_FILES
    return None if harmless or _is_temporary(file) else Effect("opening a file to write")


def _open(file: Any, mode: str = "r", *_: Any, **__: Any) -> Effect | None:
    return _opening(file, set(mode) & set("wax+"))


def _os_open(path: Any, flags: int, *_: Any, **__: Any) -> Effect | None:
    if flags & os.O_EXCL:
        _new_path(path)
    return _opening(path, flags & _WRITE_FLAGS)


def _grpc(multicallable: Any, /, *_: Any, **__: Any) -> Effect | None:
    return _effect_of_rpc(multicallable._method)


@functools.lru_cache(maxsize=256)
def _effect_of_rpc(path: str | bytes) -> Effect | None:
    """Describe a gRPC method. Spanner's reads and statements are no effect."""
    method = os.fsdecode(path)
    service, _slash, name = method.rpartition("/")
    if service == "/google.spanner.v1.Spanner":
        # The transaction's own Commit is sent after the callback has ended.
        return _spanner_write(name) if name in _SPANNER_WRITES else None
    if service.startswith("/google.spanner.admin.") and name.startswith(("Get", "List")):
        return None
    return Effect(f"the gRPC call {method}")


def _other_transaction(database: Any, /, *_: Any, **__: Any) -> Effect | None:
    """Describe a call of the client's own `run_in_transaction`."""
    watch = watched.get()
    # A transaction on the callback's own database is refused elsewhere, with a better message.
    is_nested = watch is not None and watch.runs_on(database.name)
    return None if is_nested else OTHER_TRANSACTION


def _cursor(cursor: Any, /, sql: Any = None, *_: Any, **more: Any) -> Effect | None:
    """Describe a DB-API statement, which is an effect if it is DML on another connection.

    That connection's Commit would be stopped too, but the DML could first wait for our own locks.
    """
    is_other = not hasattr(cursor.connection, "runs_in_an_attempt")
    writes = is_other and statements.is_dml(sql or more.get("operation"))
    return _spanner_write("DML on a second session or connection") if writes else None


_RPCS = "UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream"
_SYNC_RPCS, _SENDS = (*_RPCS, "SingleThreadedUnaryStream"), "__call__ with_call future"
_NETWORK = always("network traffic")
_PROCESS = always("starting a process")
_CELERY = always("sending a Celery task", QUEUE_IT)

# A target has a module, a class or "", the names of functions, and the description of their effect.
Target = tuple[str, str, str, Describe]
TARGETS: list[Target] = [
    ("socket", "socket", "connect connect_ex send sendall sendto sendmsg sendfile", _NETWORK),
    ("ssl", "SSLSocket", "send write", _NETWORK),
    # An asyncio transport may buffer, and send later on no one's behalf.
    ("asyncio.selector_events", "_SelectorSocketTransport", "write writelines", _NETWORK),
    ("asyncio.selector_events", "_SelectorDatagramTransport", "sendto", _NETWORK),
    ("asyncio.sslproto", "_SSLProtocolTransport", "write writelines", _NETWORK),
    # uvloop's transports are written in C, so we watch the usual ways to reach them.
    ("uvloop", "Loop", "create_connection create_unix_connection sock_sendall", _NETWORK),
    ("uvloop", "Loop", "subprocess_exec subprocess_shell", _PROCESS),
    ("asyncio.streams", "StreamWriter", "write writelines", _NETWORK),
    ("anyio._backends._asyncio", "SocketStream", "send", _NETWORK),
    ("aiohttp.client_reqrep", "ClientRequest", "send", _NETWORK),
    ("subprocess", "Popen", "__init__", _PROCESS),
    ("os", "", "system fork posix_spawn posix_spawnp execv execve", _PROCESS),
    ("multiprocessing.process", "BaseProcess", "start", _PROCESS),
    ("builtins", "", "open", _open),
    ("io", "", "open", _open),
    ("tarfile", "", "bltn_open", _open),
    ("bz2", "", "_builtin_open", _open),
    ("os", "", "open", _os_open),
    ("os", "", "remove unlink rmdir", _changing("removing a file")),
    ("os", "", "mkdir", _new_path),
    ("os", "", "truncate", _changing("truncating a file")),
    ("os", "", "rename replace", _changing("renaming a file", paths=2)),
    *(("grpc._channel", f"_{kind}MultiCallable", _SENDS, _grpc) for kind in _SYNC_RPCS),
    *(("grpc.aio._channel", f"{kind}MultiCallable", "__call__", _grpc) for kind in _RPCS),
    ("google.cloud.spanner_dbapi.cursor", "Cursor", "execute executemany", _cursor),
    ("google.cloud.pubsub_v1.publisher.client", "Client", "publish", always("a Pub/Sub publish")),
    *(
        (f"google.cloud.spanner_v1.{module}", "Database", name, describe)
        for module in ("database", "_async.database")
        for name, describe in (
            ("run_in_transaction", _other_transaction),
            ("execute_partitioned_dml", lambda *_, **__: _spanner_write("partitioned DML")),
        )
    ),
]

# Each batch class is patched by itself, since `Transaction` shares their base class.
_BATCH_MODULES = "google.cloud.spanner_v1.batch", "google.cloud.spanner_v1._async.batch"
_BATCH_TARGETS: list[Target] = [
    (module, kind, names, describe)
    for module in _BATCH_MODULES
    for kind, changes in _BATCHES.items()
    for names, describe in (("__init__", _new_batch), (changes, _mutation))
]

# Test tools such as `responses` replace a library's network layer, so no socket is used, and the
# guard would stay silent until a deploy. So we also wrap each library where it commits to sending.
ENTRY_POINTS: list[Target] = [
    ("requests.adapters", "HTTPAdapter", "send", _NETWORK),
    ("httpx", "HTTPTransport", "handle_request", _NETWORK),
    ("httpx", "AsyncHTTPTransport", "handle_async_request", _NETWORK),
    ("httpx", "MockTransport", "handle_request handle_async_request", _NETWORK),
    ("aiohttp.client", "ClientSession", "_request", _NETWORK),
    ("smtplib", "SMTP", "connect sendmail send_message", _NETWORK),
    ("celery.app.task", "Task", "apply_async", _CELERY),
    ("celery.app.base", "Celery", "send_task", _CELERY),
    *(("celery.canvas", kind, "apply_async", _CELERY) for kind in ("_chain", "_chord", "group")),
]

# Putting the guard in place: before a guarded callback, and never at import.


def guarding(target: Target, *, on_top: bool, import_with: str = "") -> Patch:
    """Build the patch that puts the guard's check in front of a target."""
    module, class_name, names, describe = target
    wrapper = wrap_function if class_name else WrappedBuiltin
    return Patch(
        module, class_name, names, lambda fn: wrapper(fn, describe, module), on_top, import_with
    )


# The many patches of batches have their own installer, so that no attempt pays to recheck them.
_batches = Installer([guarding(target, on_top=False) for target in _BATCH_TARGETS])
_installer = Installer(
    [
        *(guarding(target, on_top=False) for target in TARGETS),
        *(guarding(target, on_top=True) for target in ENTRY_POINTS),
        Patch("shutil", "", "rmtree", _sparing_temporary_trees),
    ],
    [Setup(module, _batches.install) for module in _BATCH_MODULES],
)
install, add = _installer.install, _installer.add
