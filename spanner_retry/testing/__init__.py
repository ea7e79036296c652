"""The real emulator, faults on the wire to it, and a fake. The pytest plugin loads by itself."""

from ._emulator import Emulator, EmulatorUnavailable
from ._fake import FakeDatabase
from ._faults import FaultProxy

__all__ = ["Emulator", "EmulatorUnavailable", "FakeDatabase", "FaultProxy"]
