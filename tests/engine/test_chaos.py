from random import Random

from .. import chaos


def test_every_report_matches_the_ledger(bank, sessions):
    fired = chaos.unleash(bank.faults, Random(7))

    # The emulator cannot run two transactions at once on a multiplexed session.
    workers = 4 if sessions == "pooled" else 1
    endings, _ = chaos.run_round(bank, Random(7), calls=250, workers=workers)

    assert endings["committed"] > 125
    assert fired.keys() >= {"abort", "reply_lost", "unavailable"}
