"""Files that are passed to a call, in every API."""

# ruff: noqa: SIM115

import csv
import dataclasses
import functools
import gzip
import io
import itertools
import os
import shutil
import tempfile
import tracemalloc
import types

import pytest
from starlette.datastructures import UploadFile
from werkzeug.datastructures import FileStorage

from spanner_retry import TransactionUsageError, after_rollback, current_attempt, run_with_retry
from spanner_retry._rerun.frameworks import FIRST_LOOK
from spanner_retry.testing import FakeDatabase

from ..harness import apart

TEXT = b"one\ntwo\nthree\n"
READ = None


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
    "open for update": lambda path: path.open("r+b"),
    "temporary": lambda path: filled(tempfile.TemporaryFile()),
    "wrapped": lambda path: io.TextIOWrapper(io.BytesIO(TEXT)),
    "gzip": lambda path: gzip.open(io.BytesIO(gzip.compress(TEXT))),
    "spooled": lambda path: filled(tempfile.SpooledTemporaryFile()),
    "named": lambda path: filled(tempfile.NamedTemporaryFile()),
    "Werkzeug": lambda path: FileStorage(filled(tempfile.TemporaryFile()), "name"),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_attempt_reads_from_where_the_call_began(twice_aborted, kind, path, caplog):
    seen, file = twice_aborted.seen, FILES[kind](path)
    file.readline()
    twice_aborted.run(lambda txn, file: twice_aborted.seen.append(os.fsencode(file.read())), file)
    file.close()
    assert (seen, caplog.text) == ([b"two\nthree\n"] * 3, "")


def test_an_upload_of_starlette_is_rewound_on_the_emulator(bank):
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
        (lambda file: nested(file, 20), True),
        (lambda file: [*[{"a": (), "b": ()} for _ in range(99)], {"meta": {"f": file}}], True),
        (lambda file: [io.BytesIO(), *range(5 * FIRST_LOOK), file], True),
        (lambda file: [*range(FIRST_LOOK), file], False),
        (lambda file: {"rows": [0] * 5 * FIRST_LOOK, "file": file}, True),
        (lambda file: functools.partial(print, file=file), True),
        (lambda file: lambda: file, True),
        (lambda file: lambda default=file: None, True),
        (lambda file: types.SimpleNamespace(file=file), False),
    ],
)
def test_where_a_file_is_looked_for(twice_aborted, wrap, is_found, monkeypatch):
    class Service:
        file = io.BytesIO(TEXT)

    held = wrap(Service.file)
    monkeypatch.setitem(globals(), "READ", Service.file.read)  # Out of sight, as a library is.
    assert twice_aborted.run(lambda txn, _: READ(), held) == (TEXT if is_found else b"")


def test_a_file_that_the_functions_code_leads_to_is_found_however_far_in(twice_aborted):
    data = {"rows": [*range(5 * FIRST_LOOK), nested(io.BytesIO(TEXT), 5)]}

    def callback(txn, data):
        return [row[0][0][0][0][0].read() for row in data["rows"] if isinstance(row, list)]

    assert twice_aborted.run(callback, data) == [TEXT]


def test_a_far_upload_is_found_although_it_is_also_handed_to_a_library(twice_aborted):
    data = {"rows": [*range(5 * FIRST_LOOK), upload := FileStorage(io.BytesIO(TEXT))]}

    def callback(txn, data):
        for row in data["rows"]:
            if isinstance(row, FileStorage):
                text = row.read()
                ascii(row)
        return text

    assert (twice_aborted.run(callback, data), upload.read()) == (TEXT, b"")


@pytest.mark.parametrize("why", ["written", "iterated", "pipe", "closed", "changed on disk"])
def test_a_file_that_cannot_be_put_back_refuses_the_rerun(twice_aborted, why, path):
    reader, writer = os.pipe()
    os.close(writer)

    def callback(txn, file):
        file.read(1)
        if why == "written":
            file.write(TEXT.decode())
        elif why == "closed":
            file.close()
        elif why == "changed on disk":
            os.utime(path, (0, 0))

    with open(reader) as pipe, path.open("r+" if why == "written" else "r") as file:
        if why == "iterated":
            next(file)  # tell() fails from here on.
        with pytest.raises(TransactionUsageError, match="TextIOWrapper in `file`"):
            twice_aborted.run(callback, pipe if why == "pipe" else file)


def test_a_file_may_be_only_written_or_be_started_anew_by_each_attempt(twice_aborted, path):
    def callback(txn, log, out):
        print("attempt", file=log)
        out.seek(0), out.truncate(), shutil.copyfileobj(io.BytesIO(TEXT), out)

    with path.open("w") as log, tempfile.TemporaryFile() as out:
        twice_aborted.run(callback, log, out)
        assert out.tell() == len(TEXT)


@pytest.mark.parametrize("reads_it_too", [False, True])
def test_an_iterator_that_draws_on_it_gives_no_line_twice(twice_aborted, reads_it_too):
    def only_the_rows(txn, file, rows):
        return list(itertools.islice(rows, current_attempt().number))

    def both(txn, file, rows):
        return file.readline(), only_the_rows(txn, file, rows)

    file = io.StringIO("a\nb\nc\nd\ne\nf\n")
    if reads_it_too:
        with pytest.raises(TransactionUsageError, match="StringIO in `file`"):
            twice_aborted.run(both, file, (line for line in file))
    else:
        lines = twice_aborted.run(only_the_rows, file, (line for line in file))
        assert lines == ["a\n", "b\n", "c\n"]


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


class Importer:
    """An ordinary object that holds a file."""

    def __init__(self, file):
        self.file, self.header = file, None

    def reads(self, txn):
        return self.file.read().split()

    def loops(self, txn):
        return [line.strip() for line in self.file]

    def hands_it_on(self, txn):
        return [word for [word] in csv.reader(self.file)]

    def starts_anew(self, txn):
        self.file.seek(0)
        return self.file.read().split()

    def peeks(self, txn):
        first = self.file.readline()
        self.file.seek(0)
        return [first.strip(), *self.file.read().split()[1:]]

    def passes_its_method_on(self, txn):
        return [line.strip() for line in iter(self.file.readline, "")]

    def __iter__(self):
        yield from self.file

    def loops_over_itself(self, txn):
        return [line.strip() for line in self]

    def remembers_the_header(self, txn):
        if self.header is None:
            self.header = self.file.readline()
        return list(self.file)

    def opens_it_anew(self, txn, path):
        self.file = path.open()
        with self.file:
            return self.file.read().split()

    def closes_it(self, txn):
        with self.file:
            return self.file.read()

    def loads_it_once(self, txn):
        if self.header is None:
            with self.file:
                self.header = self.file.read()
        return self.header.split()

    def logs(self, txn):
        print("attempt", file=self.file)


@dataclasses.dataclass
class Job:
    file: object


WORDS = TEXT.decode().split()
WAYS = ["reads", "loops", "hands_it_on", "peeks", "passes_its_method_on"]
SHARED = Importer(None)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("held_by", ["self", "an argument", "a dataclass", "the closure"])
@pytest.mark.parametrize("kind", ["StringIO", "text"])
def test_a_file_that_an_object_holds_goes_back(twice_aborted, kind, held_by, way, path):
    method = getattr(Importer, way)
    with FILES[kind](path) as file:
        holder = Job(file) if held_by == "a dataclass" else Importer(file)
        call = {
            "self": [types.MethodType(method, holder)],
            "the closure": [lambda txn: method(holder, txn)],
        }.get(held_by, [lambda txn, given: method(given, txn), holder])
        assert twice_aborted.run(*call) == WORDS


@pytest.mark.parametrize("way", [way for way in WAYS if way != "peeks"])
@pytest.mark.parametrize("why", ["a global", "a pipe", "another call has it"])
def test_reading_a_file_that_may_not_go_back_refuses_the_rerun(why, way, monkeypatch):
    reader, writer = os.pipe()
    os.close(writer)
    importer, database = Importer(io.StringIO(TEXT.decode())), FakeDatabase(aborts=1)
    method = getattr(Importer, way)

    def with_a_global(txn):
        return method(SHARED, txn)

    def beside_another_call(txn):
        if current_attempt().number == 1:
            apart(run_with_retry, FakeDatabase(), importer.reads)
        return method(importer, txn)

    monkeypatch.setattr(SHARED, "file", importer.file)
    with open(reader) as pipe, pytest.raises(TransactionUsageError, match="may have used up"):
        callbacks = {"a global": with_a_global, "a pipe": getattr(Importer(pipe), way)}
        run_with_retry(database, callbacks.get(why, beside_another_call))


def test_an_upload_in_self_goes_back(twice_aborted):
    with filled(tempfile.TemporaryFile()) as file:
        assert twice_aborted.run(Importer(FileStorage(file, "name")).reads) == TEXT.split()


def test_a_file_that_an_object_yields_from_is_rewound(twice_aborted):
    assert twice_aborted.run(Importer(io.StringIO(TEXT.decode())).loops_over_itself) == WORDS


def test_a_global_one_may_be_read_if_each_attempt_starts_it_anew(twice_aborted, monkeypatch):
    monkeypatch.setattr(SHARED, "file", io.StringIO(TEXT.decode()))
    assert twice_aborted.run(lambda txn: SHARED.starts_anew(txn)) == WORDS


def test_a_global_file_that_is_read_before_the_seek_refuses_the_rerun(twice_aborted, monkeypatch):
    monkeypatch.setattr(SHARED, "file", io.StringIO(TEXT.decode()))
    with pytest.raises(TransactionUsageError, match="StringIO in `SHARED`"):
        twice_aborted.run(lambda txn: SHARED.peeks(txn))


def test_an_object_may_open_its_file_in_each_attempt_or_load_it_once(twice_aborted, path):
    assert twice_aborted.run(Importer(None).opens_it_anew, path) == WORDS
    importer = Importer(path.open())
    assert [twice_aborted.run(importer.loads_it_once) for _ in range(2)] == [WORDS] * 2


@pytest.mark.parametrize("way", ["remembers_the_header", "closes_it"])
def test_an_object_that_closes_its_file_or_remembers_a_part_refuses_the_rerun(twice_aborted, way):
    with pytest.raises(TransactionUsageError, match="StringIO in `self`"):
        twice_aborted.run(getattr(Importer(io.StringIO(TEXT.decode())), way))


def test_a_file_that_someone_else_moves_while_the_call_waits_is_left_to_them():
    importer = Importer(io.StringIO(TEXT.decode()))

    def callback(txn):
        after_rollback(importer.file.seek, 4)
        return importer.reads(txn)

    with pytest.raises(TransactionUsageError, match="StringIO in `importer`"):
        run_with_retry(FakeDatabase(aborts=1), callback)
    assert importer.file.tell() == 4


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["StringIO", "w", "w+", "a+"])
def test_a_shared_log_refuses_nothing(twice_aborted, kind, is_global, tmp_path, monkeypatch):
    with io.StringIO() if kind == "StringIO" else (tmp_path / "log").open(kind) as log:
        monkeypatch.setattr(SHARED, "file", log)
        twice_aborted.run((lambda txn: SHARED.logs(txn)) if is_global else Importer(log).logs)
        assert log.tell() == 3 * len("attempt\n")


def test_a_memo_in_another_object_does_not_keep_a_file_from_going_back():
    class Rates:
        table = None

        def load(self):
            if self.table is None:
                self.table = {"eur": 1}

    class Importer:
        def __init__(self):
            self.file, self.rates = io.BytesIO(TEXT), Rates()

        def run(self, txn):
            self.rates.load()
            return self.file.read()

    assert run_with_retry(FakeDatabase(aborts=2), Importer().run) == TEXT
