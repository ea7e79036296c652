"""An attempt may change the files that `tempfile` has made in it, and no others."""

import io
import os
import shutil
import tempfile
from pathlib import Path

import openpyxl
import pytest

from spanner_retry import SideEffectError, run_with_retry
from spanner_retry.testing import FakeDatabase


def aborted_twice(fn):
    return run_with_retry(FakeDatabase(aborts=2), lambda txn: fn())


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def new_file():
    descriptor, name = tempfile.mkstemp()
    os.close(descriptor)
    return Path(name)


def test_openpyxl_saves_a_workbook_to_memory(threads_bank, scratch):
    def export(txn):
        book, out = openpyxl.Workbook(), io.BytesIO()
        for row in txn.execute_sql("SELECT Id FROM Accounts ORDER BY Id"):
            book.active.append(row)
        book.save(out)
        return out

    threads_bank.faults.abort("commit")
    saved = run_with_retry(threads_bank.database, export)
    assert list(openpyxl.load_workbook(saved).active.values) == [("alice",), ("bob",)]
    assert os.listdir(scratch) == []


def test_temporary_files_and_directories_may_be_written_and_removed(scratch):
    def work():
        with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
            Path(file.name).write_text("x")
            (inner := Path(folder, "inner")).mkdir()
            shutil.copy(file.name, inner / "copy")
            (inner / "copy").rename(inner / "moved")
        os.truncate(name := new_file(), 0)
        name.unlink()

    aborted_twice(work)
    assert os.listdir(scratch) == []


def write_through_a_link(kept):
    (link := Path(tempfile.mkdtemp(), "link")).symlink_to(kept)
    link.write_text("changed")


@pytest.mark.parametrize(
    "effect",
    [
        lambda kept: os.replace(new_file(), kept),
        lambda kept: shutil.move(new_file(), kept),
        lambda kept: kept.rename(new_file()),
        lambda kept: (new_file(), kept.write_text("changed")),
        lambda kept: (new_file(), kept.unlink()),
        lambda kept: (new_file(), shutil.rmtree(kept.parent)),
        lambda kept: Path(tempfile.mkdtemp(), "..", kept.name).unlink(),
        write_through_a_link,
    ],
)
def test_a_temporary_file_from_before_the_attempt_is_still_guarded(effect):
    (kept := new_file()).write_text("kept")
    with pytest.raises(SideEffectError):
        aborted_twice(lambda: effect(kept))
    assert kept.read_text() == "kept"
