"""Stopping side effects inside a callback."""

from .install import install
from .stack import boundary
from .watch import Watch, allow_side_effects, check, side_effect, watched

__all__ = ["Watch", "allow_side_effects", "boundary", "check", "install", "side_effect", "watched"]
