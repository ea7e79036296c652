"""Stopping side effects inside a callback."""

from .install import install
from .stack import Frame, Stack, boundary, is_started_by_the_client
from .targets import OTHER_TRANSACTION
from .watch import Unwatched, Watch, allow_side_effects, check, watched
from .wrappers import side_effect

__all__ = [
    "OTHER_TRANSACTION",
    "Frame",
    "Stack",
    "Unwatched",
    "Watch",
    "allow_side_effects",
    "boundary",
    "check",
    "install",
    "is_started_by_the_client",
    "side_effect",
    "watched",
]
