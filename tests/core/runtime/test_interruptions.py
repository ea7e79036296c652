import functools
import inspect
import signal

import pytest

from spanner_retry._core.runtime.interruptions import ignoring, is_interruption


def plain(number, frame):
    raise ValueError


def forgetful(number, frame):
    del number, frame
    raise ValueError


def indirect(*arguments):
    int("not a number")


class Penalty:
    def __call__(self, number, frame):
        raise ValueError


def raised_by(handler, *, keep_installed):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            if not keep_installed:
                signal.signal(signal.SIGUSR1, before)
    except ValueError as error:
        return is_interruption(error)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("keep_installed", [True, False])
@pytest.mark.parametrize(
    "handler", [plain, indirect, Penalty(), Penalty().__call__, functools.partial(plain)]
)
def test_what_a_signal_handler_raised_is_an_interruption(handler, keep_installed):
    assert raised_by(handler, keep_installed=keep_installed)


def walks_the_stack(number, frame):
    while frame:
        frame = frame.f_back
    raise ValueError


@pytest.mark.parametrize("handler", [functools.partial(forgetful), walks_the_stack])
def test_a_handler_that_dropped_its_arguments_still_raises_an_interruption(handler):
    assert raised_by(handler, keep_installed=True)


def test_an_ordinary_error_is_no_interruption_even_inside_a_handler():
    verdicts = []

    def handler(number, frame):
        try:
            plain(number, frame)
        except ValueError as error:
            verdicts.append(is_interruption(error))

    raised_by(handler, keep_installed=True)
    assert verdicts == [False]
    assert not is_interruption(ValueError())


def test_ignoring_ignores_only_what_it_was_told_to():
    with ignoring(ValueError):
        raise ValueError
    with pytest.raises(KeyError), ignoring(ValueError):
        raise KeyError


def test_a_decorator_that_a_handler_shares_makes_no_interruption():
    def logged(fn):
        return lambda *arguments: fn(*arguments)

    before = signal.signal(signal.SIGUSR1, logged(plain))
    try:
        logged(divmod)(1, 0)
    except ZeroDivisionError as error:
        assert not is_interruption(error)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert raised_by(logged(forgetful), keep_installed=True)


@pytest.mark.parametrize("number", [2, 1000])
def test_a_function_that_is_given_its_callers_frame_is_no_handler(number):
    def check():
        plain(number, inspect.currentframe())

    with pytest.raises(ValueError) as caught:
        check()
    assert not is_interruption(caught.value)
