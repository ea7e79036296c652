"""Files that are passed to a call, in every API."""

# ruff: noqa: SIM115

import csv
import functools
import gzip
import io
import itertools
import os
import tempfile
import tracemalloc
import types

import pytest
from starlette.datastructures import UploadFile
from werkzeug.datastructures import FileStorage

from spanner_retry import current_attempt
from spanner_retry._orm.slate.search import DEEPEST, FIRST_LOOK

TEXT = b"one\ntwo\nthree\n"


@pytest.fixture
def twice_aborted(unit):
    unit.database.aborts = 2
    return unit


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "lines").write_bytes(TEXT)
    return path


def filled(file):
    file.write(TEXT)
    file.seek(0)
    return file


FILES = {
    "BytesIO": lambda path: io.BytesIO(TEXT),
    "StringIO": lambda path: io.StringIO(TEXT.decode()),
    "binary": lambda path: path.open("rb"),
    "text": lambda path: path.open(),
    "wrapped": lambda path: io.TextIOWrapper(io.BytesIO(TEXT)),
    "gzip": lambda path: gzip.open(io.BytesIO(gzip.compress(TEXT))),
    "spooled": lambda path: filled(tempfile.SpooledTemporaryFile()),
    "named": lambda path: filled(tempfile.NamedTemporaryFile()),
    "Werkzeug": lambda path: FileStorage(filled(tempfile.TemporaryFile()), "name"),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_attempt_reads_from_where_the_call_began(twice_aborted, kind, path, caplog):
    seen, file = [], FILES[kind](path)
    file.readline()
    twice_aborted.run(lambda txn, file: seen.append(os.fsencode(file.read())), file)
    file.close()
    assert (seen, caplog.text) == ([b"two\nthree\n"] * 3, "")


def test_on_the_emulator_with_an_upload_of_starlette(bank):
    def load(txn, upload):
        txn.insert("Ledger", ["Id"], [[line.decode()] for line in upload.file])

    bank.faults.abort(times=2)
    with filled(tempfile.SpooledTemporaryFile(max_size=1)) as file:
        bank.run(load, upload=UploadFile(file))
    assert bank.table("SELECT COUNT(*) FROM Ledger") == [[3]]


def nested(value, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


@pytest.mark.parametrize(
    ("wrap", "is_found"),
    [
        (lambda file: {"a": ({file: 1},)}, True),
        (lambda file: nested(file, DEEPEST), True),
        (lambda file: nested(file, DEEPEST + 1), False),
        (lambda file: [io.BytesIO(), *range(5 * FIRST_LOOK), file], True),
        (lambda file: [*range(FIRST_LOOK), file], False),
        (lambda file: {"rows": [0] * 5 * FIRST_LOOK, "file": file}, True),
        (lambda file: functools.partial(print, file=file), True),
        (lambda file: lambda: file, True),
        (lambda file: lambda default=file: None, True),
        (lambda file: types.SimpleNamespace(file=file), False),
    ],
)
def test_where_it_is_looked_for(twice_aborted, wrap, is_found):
    class Service:
        file = io.BytesIO(TEXT)

    held = wrap(Service.file)
    assert twice_aborted.run(lambda txn, _: Service.file.read(), held) == (
        TEXT if is_found else b""
    )


def test_the_users_own_containers_are_never_put_back(twice_aborted):
    log, counts, cycle = [io.BytesIO()], {"n": 0}, []
    cycle.append(cycle)

    def callback(txn, log, cycle):
        log.append(None)
        counts["n"] += 1

    twice_aborted.run(callback, log, cycle)
    assert (len(log), counts) == (4, {"n": 3})


def test_one_whose_content_has_changed_stays_where_it_is_with_one_warning(twice_aborted, caplog):
    def write(txn, out):
        if current_attempt().number > 1:
            out.write(b"x")

    twice_aborted.run(write, out := io.BytesIO())
    assert (out.getvalue(), caplog.text.count("argument 1 is a BytesIO")) == (b"xx", 1)


@pytest.mark.parametrize("why", ["writable", "iterated", "pipe", "closed", "changed on disk"])
def test_so_does_one_that_cannot_be_put_back(twice_aborted, why, path, caplog):
    reader, writer = os.pipe()
    os.close(writer)

    def callback(txn, file):
        if why == "closed":
            file.close()
        elif why == "changed on disk":
            os.utime(path, (0, 0))

    with open(reader) as pipe, path.open("r+" if why == "writable" else "r") as file:
        if why == "iterated":
            next(file)  # tell() fails from here on.
        twice_aborted.run(callback, pipe if why == "pipe" else file)
    assert caplog.text.count("argument 1 is a TextIOWrapper") == 1


@pytest.mark.parametrize("rows", [lambda file: (line for line in file), csv.reader])
def test_an_iterator_that_draws_on_it_gives_no_line_twice(twice_aborted, rows, caplog):
    def callback(txn, file, rows):
        return list(itertools.islice(rows, current_attempt().number))

    file = io.StringIO("a\nb\nc\nd\ne\nf\n")
    lines = twice_aborted.run(callback, file, rows(file))
    assert len(set(map(str, lines))) == 3 and file.tell() > 4
    assert "argument 1 is a StringIO" in caplog.text


def test_an_iterator_over_a_list_does_not_stand_in_the_way(twice_aborted):
    assert twice_aborted.run(lambda txn, file, _: file.read(), io.BytesIO(TEXT), iter([1])) == TEXT


def test_noting_a_file_reads_none_of_it(twice_aborted, path):
    path.write_bytes(bytes(20 << 20))
    with path.open("rb") as file, io.BytesIO(bytes(20 << 20)) as in_memory:
        tracemalloc.start()
        twice_aborted.run(lambda txn, *files: [each.read(1) for each in files], file, in_memory)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 5 << 20
