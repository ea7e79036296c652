"""Recognizing `unittest.mock` without importing it."""

from types import FunctionType, MethodType


def is_mock_object(value: object) -> bool:
    """It looks only at the type, so a proxy is not made to find its target."""
    return "NonCallableMock" in [kind.__name__ for kind in type(value).__mro__]


def is_mock(value: object) -> bool:
    """Also true of the function that `autospec` builds around a mock, but of no other wrapper."""
    if type(value) is MethodType:
        value = value.__func__
    if type(value) is FunctionType:
        return "mock" in vars(value) and is_mock_object(vars(value)["mock"])
    return is_mock_object(value)
