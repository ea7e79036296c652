"""Stopping side effects inside a callback."""

from .install import install
from .stack import boundary
from .targets import OTHER_TRANSACTION
from .watch import Effect, Watch, allow_side_effects, check, watched
from .wrappers import side_effect

__all__ = [
    "OTHER_TRANSACTION",
    "Effect",
    "Watch",
    "allow_side_effects",
    "boundary",
    "check",
    "install",
    "side_effect",
    "watched",
]
