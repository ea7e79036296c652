"""Copying a container that another thread changes all the time."""

import sys
import threading
from collections import OrderedDict, defaultdict, deque

import pytest

from spanner_retry._core.runtime.objects import items_of
from spanner_retry._rerun.states import keeper_of


@pytest.mark.parametrize("kind", [deque, set, dict, OrderedDict, defaultdict])
def test_a_copy_never_fails_because_another_thread_changes_the_container(kind):
    container, is_done = kind(), threading.Event()
    add = getattr(container, "append", None) or getattr(container, "add", None)
    add = add or container.setdefault

    def change():
        while not is_done.is_set():
            add(1)
            container.clear()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(20_000):
            assert list(keeper_of(kind).copy(container)) in ([], [1])
            assert set(items_of(container, 10)) <= {1, None}
    finally:
        is_done.set()
        thread.join()
        sys.setswitchinterval(interval)
