"""The test kit: the real emulator, faults on the wire to it, and a fake database.

_emulator.py  finds or starts an emulator, and makes databases and clients on it
_faults.py    a gRPC proxy in front of the emulator, which fails on request
_fake.py      `FakeDatabase`, for unit tests
_calls.py     how a call runs on a fake or on a mock
_replay.py    `--spanner-replay`, which runs each callback twice and compares the work
plugin.py     the fixtures and the flag, which pytest loads by itself
"""

from ._emulator import Emulator
from ._fake import FakeDatabase
from ._faults import FaultProxy
from ._launch import EmulatorUnavailable

__all__ = ["Emulator", "EmulatorUnavailable", "FakeDatabase", "FaultProxy"]
