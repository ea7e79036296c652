"""What a database remembers of the checkouts that their callers have abandoned."""

from spanner_retry._core.client.sessions import SlowCheckouts


class Checkout:
    def __init__(self):
        self.has_ended, self.times_asked = False, 0

    @property
    def is_running(self):
        self.times_asked += 1
        return not self.has_ended


def test_an_ended_checkout_is_forgotten_even_while_something_keeps_it_alive():
    checkouts, ended, running = SlowCheckouts(), Checkout(), Checkout()
    checkouts.abandon(ended)
    checkouts.abandon(running)
    ended.has_ended = True

    assert [checkouts.abandoned() for _ in range(3)] == [[running]] * 3
    assert ended.times_asked == 1
