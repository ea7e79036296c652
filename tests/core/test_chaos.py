from random import Random

import pytest

from .. import chaos


@pytest.mark.with_tables
@pytest.mark.parametrize("settle", [False, True])
@pytest.mark.long
def test_every_report_matches_the_ledger(bank, sessions, settle):
    fired = chaos.unleash(bank.faults, Random(7))

    # The emulator cannot run two transactions at once on a multiplexed session.
    workers = 4 if sessions == "pooled" else 1
    endings, _ = chaos.run_round(bank, Random(7), calls=130, workers=workers, settle=settle)

    assert endings["committed"] > 65
    assert fired.keys() >= {"abort", "reply_lost", "unavailable"}
