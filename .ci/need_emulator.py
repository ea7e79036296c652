"""Run `spanner-retry emulator install` if there is no emulator. The Makefile calls this."""

import os
import sys

from spanner_retry.__main__ import main
from spanner_retry.testing import Emulator, EmulatorUnavailable

try:
    with Emulator():
        pass
except EmulatorUnavailable as error:
    if os.environ.get("SPANNER_EMULATOR_HOST") or os.environ.get("SPANNER_EMULATOR_BINARY"):
        sys.exit(str(error))
    main(["emulator", "install"])
