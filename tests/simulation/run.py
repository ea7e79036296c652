"""One seed: processes that make transfers and relay messages, an operator, and bad luck."""

import asyncio
import contextlib
import itertools
import logging
from unittest import mock

from google.api_core.exceptions import GoogleAPICallError

from spanner_retry import CommitOutcomeUnknown, RetriesExhausted, RetryPolicy, deadline, schema
from spanner_retry._core.runtime.drivers import ASYNCIO
from spanner_retry._core.state.outcome import _NOTES
from spanner_retry.idempotency import resolve_async
from spanner_retry.outbox import Relay
from spanner_retry.outbox import _registry as registry
from spanner_retry.outbox._inspection import CannotChange, Outbox
from spanner_retry.outbox._relay import deciding
from spanner_retry.outbox._store import FAILURES, Store

from ..model import Network, Settings, Spanner, World, connect
from . import bank
from .bank import AlreadyPaid, Bank, Call, InsufficientFunds
from .history import History

_DENIALS = ("read", "spanner_retry_lines"), ("delete", "spanner_retry_places")
_TIME_TO_FINISH = 120  # Once the faults have stopped.
_LATEST_REQUEST = 100  # By then, every request that was late has arrived.


def simulate(seed, calls=300):
    """Returns the finished `Simulation`, whose `history.violations` should be empty."""
    simulation = Simulation(seed, calls)
    with (
        mock.patch.dict(registry.by_name, clear=True),
        # Once another test has set Django up, this would wait for real threads.
        mock.patch("spanner_retry.outbox.around_deliveries", lambda _: lambda hook: hook()),
        mock.patch.object(deciding, "_SAVE_FLOOR_EVERY", 2.0),
        mock.patch.object(logging.getLogger("spanner_retry"), "disabled", True),
    ):
        simulation.world.run(simulation.main(), multiplexed=simulation.world.chance(0.75))
    return simulation


class Simulation:
    """Each seed also draws its own mix of load and faults, since any one mix hides some bugs."""

    def __init__(self, seed, calls):
        self.world = world = World(seed)
        self.calls, self._calls_wanted = [], calls
        self._choose = choose = lambda *values: world.rng.choice(values)
        self._settings = Settings(
            clock_uncertainty=choose(0.001, 0.007, 0.03),
            silent_aborts=choose(0.2, 0.9),
            lost_locks=choose(0, 0.03),
            retry_infos=choose(0, 0.5),
            deferred_commits=choose(0, 0.05),
            stuck_commits=choose(0, 0.003),
            forgotten_commits=choose(0, 0.5),
            lost_sessions=choose(0, 0.0005),
            locks_timestamp_prefixes=bool(seed % 2),
        )
        self.server = Spanner(world, (*schema.TABLES, *bank.TABLES), self._settings)
        self.network = Network(self.server, hop=choose(0.0005, 0.002, 0.002, 0.03))
        self._accounts = choose(4, 20, 200, 200, 1000, 1000)
        self.server.load("accounts", [{"id": n, "balance": 100} for n in range(self._accounts)])
        self.history = History(self.server)
        self._pause = choose(0.005, 0.02, 0.02, 0.2)  # Between one worker's calls.
        # How many calls have each of these.
        self._shares = {name: choose(0.03, 0.03, 0.15, 0.5) for name in ("key", "hooks", "dml")}
        self._order_keys = choose(3, 10, 100)
        self._denial = choose(None, None, None, *_DENIALS)  # It lasts until near the end.
        self._processes, self._numbers = [], itertools.count(1)
        self._repeats = []  # Orders that their customers have sent again.
        self._calls_running = 0
        self._has_faults = True

    async def main(self):
        self._bank = Bank(self.world, self.history)
        self._bank.hook_failure_rate = self._choose(0.02, 0.2)
        self.network.fault_rate = self._choose(0, 0.003, 0.02)
        self.history.operator = self.world.start_process("operator")
        self.history.operator.start(self._operator())
        self.server.process.start(self._expire_rows())
        self._processes = [self._start_process() for _ in range(self._choose(2, 3, 4))]
        seconds_between_accidents = self._choose(1, 5)
        while len(self.calls) < self._calls_wanted:
            await asyncio.sleep(self.world.rng.expovariate(1 / seconds_between_accidents))
            self._cause_an_accident()
        await self._finish()
        self.history.check(self.calls)

    async def _finish(self):
        self.server.settings = Settings(
            clock_uncertainty=self._settings.clock_uncertainty,
            locks_timestamp_prefixes=self._settings.locks_timestamp_prefixes,
        )
        self.network.fault_rate = self._bank.hook_failure_rate = 0
        self._has_faults = False
        if self.server.denied:
            await self._wait_for_the_plain_messages()
        until = self.world.now + _TIME_TO_FINISH
        while (left := self._work_left()) and self.world.now < until:
            await asyncio.sleep(1)
        self.history.require(not left, "It did not finish once the faults had stopped", left)
        self.seconds = self.world.now
        for process in *self._processes, self.history.operator:
            process.kill()
        await asyncio.sleep(_LATEST_REQUEST)
        # A Commit that no one could settle may have landed meanwhile, with its messages.
        until, self._processes = self.world.now + _TIME_TO_FINISH, [self._start_process()]
        while not left and self._work_left() and self.world.now < until:
            await asyncio.sleep(1)

    async def _wait_for_the_plain_messages(self):
        """No ordered one can finish meanwhile, and that must hold up none of them."""
        until, outbox = self.world.now + _TIME_TO_FINISH, self.server.tables["spanner_retry_outbox"]
        while self.world.now < until:
            await asyncio.sleep(1)
            left = [row for row in outbox.all() if "order_key" not in bank.HOOKS[row["name"]]]
            if not (left or self._calls_running):
                break
        self.history.require(not left, "A healthy message waited for others", left[:3])
        self.server.denied.clear()

    def _work_left(self):
        messages = self.server.tables["spanner_retry_outbox"].all()
        return self._calls_running or self._unresolved() or messages[:3]

    def _unresolved(self):
        return [call for call in self.calls if call.commit_id and call.ending == "unknown"]

    def _cause_an_accident(self):
        rng = self.world.rng
        process = self._processes[place := rng.randrange(len(self._processes))]
        self.history.counts[accident := self._choose("deaths", "pauses", "partitions")] += 1
        if accident == "deaths":
            process.kill()
            self._processes[place] = self._start_process()
        elif accident == "pauses":
            process.pause(rng.uniform(0, 12))
        else:
            self.network.cut_off_until[process] = self.world.now + rng.uniform(0, 8)

    async def _expire_rows(self):
        while self._has_faults:
            await asyncio.sleep(5)
            await self.server.delete_expired_rows(share=0.5)

    # A process of the service

    def _start_process(self):
        clock_error = self.world.rng.uniform(-0.5, 0.5)
        process = self.world.start_process(f"process {next(self._numbers)}", clock_error)
        if self._denial and self._has_faults:
            self.server.denied.add((process, *self._denial))
        process.start(self._serve())
        return process

    async def _serve(self):
        database = await connect(self.network)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._relay(database))
            for _ in range(3):
                group.create_task(self._worker(database))

    async def _relay(self, database):
        """Now and then it is stopped, as in a deploy."""
        while True:
            relay = Relay(
                database, concurrency=self._choose(1, 8), poll_interval=self._choose(0.3, 2)
            )
            if self._has_faults:
                self.world.process.call_later(self.world.rng.expovariate(1 / 20), relay.stop)
            await relay.run_async()

    async def _worker(self, database):
        options = {"policy": self._policy()}
        if self.world.chance(0.2):
            options["isolation_level"] = "REPEATABLE_READ"
        make = self._bank.teller(database, **options)
        while len(self.calls) < self._calls_wanted and not self.world.process.is_dead:
            self.calls.append(
                call := Call(str(len(self.calls)), self._order(), self.world.chance(0.1))
            )
            self._calls_running += 1
            try:
                await asyncio.create_task(self._call(make, call, options["policy"]))
            finally:
                self._calls_running -= 1
            if call.ending not in ("committed", "duplicate") and call.order["key"]:
                self._repeats += [call.order] * self.world.chance(0.5)
            until = self.world.now + self.world.rng.expovariate(1 / self._pause)
            while self.world.now < until and not (self._repeats and self.world.chance(0.3)):
                await asyncio.sleep(min(until - self.world.now, 0.005 if self._repeats else 0.05))

    def _policy(self):
        return RetryPolicy(
            deadline=self._choose(0.5, 3, 15),
            grace=self._choose(0.2, 2),
            settle_commits=self.world.chance(0.5),
        )

    def _order(self):
        rng, chance = self.world.rng, self.world.chance
        if self._repeats:
            return self._repeats.pop()
        if self.calls and chance(0.1) and (old := rng.choice(self.calls).order)["key"]:
            return old
        key = f"key {len(self.calls)}" if chance(self._shares["key"]) else None
        style = (
            self._choose("dml", "last_statement") if chance(self._shares["dml"]) else "mutations"
        )
        retention = bank.SHORT_RETENTION if chance(0.2) else None
        order = {
            "key": key,
            "retention": retention,
            "has_own_row": bool(key) and not retention and style == "mutations" and chance(0.5),
            "accounts": rng.sample(range(self._accounts), 2),
            "amount": rng.randrange(1, 70),
            "thinking": 0.03 if chance(0.2) else 0.001,
            "style": style,
            "order key": rng.randrange(self._order_keys),
            "hooks": rng.choices(
                list(bank.HOOKS), k=chance(self._shares["hooks"]) * rng.randint(1, 3)
            ),
        }
        self._repeats += [order] * (bool(key) and self._choose(0, 0, 1, 2))
        return order

    async def _call(self, make, call, policy):
        process, began, paused = (
            self.world.process,
            self.world.now,
            self.world.process.seconds_paused,
        )
        if self._has_faults and self.world.chance(0.03):
            process.call_later(self.world.rng.uniform(0, 0.03), asyncio.current_task().cancel)
        try:
            call.result = await make(call)
        except (Exception, asyncio.CancelledError) as error:
            call.error = error
        if process.is_dead:
            call.error = None
            return
        call.ending = self._ending_of(call)
        # A Rollback gets a quarter of a second, even after a callback that overran.
        limit = policy.deadline + policy.grace + 0.3 + process.seconds_paused - paused
        is_in_time = call.order["hooks"] or self.world.now - began <= limit
        self.history.require(is_in_time, "A call outlasted its deadline and its grace", call)

    def _ending_of(self, call):
        if (error := call.error) is None:
            return "committed" if call.joins or call.result == call.id else "duplicate"
        if isinstance(error, asyncio.CancelledError):
            notes = " ".join(getattr(error, "__notes__", ()))
            said = [ending for ending in ("committed", "unknown") if _NOTES[ending] in notes]
            return f"cancelled: {said[0] if said else 'not committed'}"
        if isinstance(error, CommitOutcomeUnknown):
            call.commit_id = error.commit_id
            return "unknown"
        if isinstance(error, InsufficientFunds | AlreadyPaid):
            return "declined"
        # On a pooled session, a request that comes late can begin a transaction, which ends ours.
        was_ousted = isinstance(error, GoogleAPICallError) and "later transaction" in error.message
        is_expected = was_ousted or isinstance(error, RetriesExhausted)
        self.history.require(is_expected, "An error that no fault explains", call)
        return "gave up"

    # The operator

    async def _operator(self):
        database = await connect(self.network)
        while True:
            await asyncio.sleep(self.world.rng.expovariate(1 / 3))
            for call in self._unresolved():
                with contextlib.suppress(CommitOutcomeUnknown):
                    timestamp = await resolve_async(database, call.commit_id)
                    call.ending = f"resolved: {'committed' if timestamp else 'not committed'}"
            # A command waits minutes for a lost request, and a person would not.
            with contextlib.suppress(*FAILURES, CannotChange), deadline(10):
                await self._tend(await Outbox.open(Store(database, ASYNCIO)))

    async def _tend(self, outbox):
        """Once the faults stop, it deals only with the dead. It must not do the relays' work."""
        chance = self.world.chance
        if self._has_faults and chance(0.5) and (entries := await outbox.entries()):
            chosen = [self.world.rng.choice(entries).id]
            await (outbox.discard if chance(0.3) else outbox.retry)(chosen)
        elif self._has_faults and chance(0.3) and (entries := await outbox.entries()):
            blocked = [each.id for each in entries if outbox.state_of(each) == "blocked"]
            await outbox.discard(blocked[: self.world.rng.randrange(30)])
        elif self._has_faults and chance(0.1):
            await outbox.discard_the_dead({"short-lived", "fragile"})
        elif chance(0.2) and (dead := await outbox.entries(only_dead=True)):
            await outbox.discard([dead[0].id])
        else:
            await outbox.retry_the_dead(None)
