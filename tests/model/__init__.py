"""A model of Spanner, under the real client, in virtual time and from one seed.

It has what the emulator lacks: transactions that overlap, uncertain clocks, and a bad network.
Each rule names its source. "The protos" are those of google.spanner.v1, and a quoted title is a
page of Spanner's documentation. Nothing here has been compared with production Spanner.
"""

from .network import Network, connect
from .server import Settings, Spanner
from .world import World

__all__ = ["Network", "Settings", "Spanner", "World", "connect"]
