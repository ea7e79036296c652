"""The values that `health` exports. Users' pickles name this module, so they must stay here."""

import enum
from dataclasses import dataclass
from datetime import datetime


class Health(enum.Enum):
    NORMAL = "normal"
    DEGRADED = "degraded"
    HALTED = "halted"


@dataclass(frozen=True)
class HealthEvent:
    """What `on_change` gets. `failures` counts the failed calls of this incident."""

    state: Health
    since: datetime
    failures: int
    last_error: BaseException | None
    last_success: datetime | None
