"""Copying a container that another thread changes all the time."""

import gc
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


@pytest.mark.parametrize("kind", [deque, OrderedDict, defaultdict])
def test_a_copy_survives_a_change_during_a_garbage_collection(kind):
    """On Python 3.11, any allocation can start one, and so let another thread run."""
    container, threshold = kind(), gc.get_threshold()
    add = getattr(container, "append", None) or (lambda key: container.update({key: key}))

    def change(phase, _):
        if phase == "start" and len(container) < most:
            add(len(container))

    gc.callbacks.append(change)
    gc.set_threshold(1)
    try:
        for most in range(1, 60):
            container.clear()
            copy = keeper_of(kind).copy(container)
            assert list(copy) == list(range(len(copy))) and len(copy) <= most
            assert kind is deque or list(copy.values()) == list(copy)
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(change)
