"""What really happened in the database, and the checks of everything else against that."""

import json
from collections import Counter, defaultdict

from spanner_retry.outbox import current_delivery
from spanner_retry.outbox._rows import DELAY, IN_LINE, Lane

from ..model.storage import MICROSECOND, microseconds
from .bank import DELAYS, HOOKS, AlreadyPaid, InsufficientFunds

_COULD_NOT_LOOK = "could not"  # In the note of an error that may be a duplicate's.


class History:
    def __init__(self, server):
        self.violations = {}  # The first of each rule.
        self.counts = Counter()
        self.operator = None
        self._server, self._world = server, server.world
        self._outbox = server.tables["spanner_retry_outbox"]
        self._opening = {row["id"]: row["balance"] for row in server.tables["accounts"].all()}
        self._entries = defaultdict(list)  # Of the ledger, by call and part.
        self._payments = defaultdict(list)  # By key: each call that made it, and when.
        self._expiries = Counter()  # By the result that the key's row held.
        self._holders = {}  # The process of each.
        self._messages = {}  # By the entry and the number that the hook is given.
        self._started, self._delivered, self._discarded = set(), set(), set()
        self._hastened = set()  # Ids that the operator has retried.
        self._created = {}  # By id, the commit timestamp.
        self._lines = defaultdict(dict)  # By order key and id: each stored message's commit.
        self._last_of_key = {}  # The commit of the message that last had its first delivery.
        self._slack = 2 * server.settings.clock_uncertainty * 1e6
        server.observers.append(self._committed)

    def require(self, truth, rule, *details):
        if not truth:
            self.violations.setdefault(rule, f"{rule}, at {self._world.now:.3f} s: {details}")

    # As it happens

    def delivery_started(self, name, entry, number, key):
        if self._world.process.is_dead:
            return
        self.counts["deliveries"] += 1
        if name == "delayed" and (id_ := current_delivery().id) not in self._hastened:
            due = self._created[id_] + DELAYS[key % len(DELAYS)] * 1e6
            self.require(self._server.now + self._slack >= due, "A hook ran before its delay", id_)
        if "order_key" in HOOKS[name] and (entry, number) not in self._started:
            self._check_turn(entry, number, key)
        self._started.add((entry, number))
        row = self._outbox.get(self._outbox.key([current_delivery().id]))
        if row is not None and row["holder"] in self._holders and _due(row) > self._server.now:
            is_holder = self._holders[row["holder"]] is self._world.process
            self.require(is_holder, "A hook ran under another's lease", row)

    def _check_turn(self, entry, number, key):
        self.counts["ordered messages"] += 1
        if (own := self._lines[key].get(id_ := current_delivery().id)) is None:
            return  # It was discarded a moment ago.
        # Commits with the same timestamp may go either way, but must not interleave.
        ahead = [
            other
            for other in self._lines[key].values()
            if other[0] < own[0] or (other[1] == entry and other[2] < number)
        ]
        last = self._last_of_key.get(key, own)
        ahead += [other for other in self._lines[key].values() if other[1] == last[1] != entry]
        self.require(not ahead, "A message started out of turn", id_, own, ahead)
        self._last_of_key[key] = own

    def delivery_succeeded(self, entry, number):
        if not self._world.process.is_dead:
            self._delivered.add((entry, number))

    def _committed(self, at, sender, changes):
        for table, old, new in changes:
            if table == "ledger":
                call, part, _ = new["id"].split("/")
                self._entries[call, part].append(new["id"])
                if new["request"]:
                    self._payments[new["request"]].append((call, self._world.now))
            elif table == "accounts":
                self.require(new["balance"] >= 0, "An account is overdrawn", new)
            elif table == "spanner_retry_keys" and new is None:
                self._expiries[old["result"]] += 1
            elif table == "spanner_retry_floors" and new is not None:
                self._floor_saved(new["empty_until"])
            elif table == self._outbox.name and (old or new):
                self._message_changed(at, sender, old, new)

    def _message_changed(self, at, sender, old, new):
        entry, number, key = json.loads((row := new or old)["arguments"])["args"]
        is_ordered = "order_key" in HOOKS[row["name"]]
        if new is None:
            if sender is self.operator:
                self._discarded.add(old["id"])
            elif is_ordered:
                is_holder = self._holders.get(old["holder"]) is sender
                self.require(is_holder, "An ordered message was finished by another process", old)
                self.require((entry, number) in self._delivered, "It finished undelivered", old)
            self._lines[key].pop(old["id"], None)
            return
        if old is None:
            self._messages[entry, number], self._created[new["id"]] = new["id"], at
            if is_ordered:
                self._lines[key][new["id"]] = at, entry, number
        elif sender is self.operator:
            self._hastened.add(new["id"])
        if new["lane"] == Lane.BLOCKED:
            self.require(not new["deliveries"], "A blocked message used up a delivery", new)
        if new["written_at"] == at and new["lane"] == Lane.PROMPT:
            # Another relay would mostly make up for one that skips a message, so we look inside.
            for run in (run for process in self._world.processes for run in process.relays):
                passed = microseconds(max(run._poller.cursor, run.measurer.floor))
                self.require(passed < at, "A message landed behind a cursor or a floor", new)
        if new["holder"] not in (None, IN_LINE):
            self._holders.setdefault(new["holder"], sender)
        if old and old["holder"] and new["written_at"] == at and at + self._slack < _due(old):
            is_holder = self._holders.get(old["holder"], sender) is sender
            self.require(is_holder, "A leased message was changed by another process", old, new)

    def _floor_saved(self, floor):
        self.counts["floors"] += 1
        for row in self._outbox.all():
            delay = DELAY // MICROSECOND * (row["lane"] == Lane.DELAYED)
            is_above = (
                row["lane"] >= Lane.DEAD or (row["due_at"] or row["written_at"] + delay) > floor
            )
            self.require(is_above, "A message is under the floor", row)

    # At the end

    def check(self, calls):
        self._check_money()
        for call in calls:
            self.counts[call.ending] += 1
            self._check_ending(call)
        for key, payments in self._payments.items():
            expiries = sum(self._expiries[f'"{call}"'] for call, _ in payments)
            self.require(len(payments) <= 1 + expiries, "A key was applied twice", key, payments)
        self._check_messages(calls)

    def _check_money(self):
        expected = Counter(self._opening)
        for row in self._server.tables["ledger"].all():
            expected[row["source"]] -= row["sum"]
            expected[row["target"]] += row["sum"]
        for row in self._server.tables["accounts"].all():
            self.require(row["balance"] == expected[row["id"]], "Money was made or lost", row)

    def _check_ending(self, call):
        own = self._entries[call.id, "outer" if call.joins else "transfer"]
        transfers, payments = self._entries[call.id, "transfer"], self._payments[call.order["key"]]
        self.require(len(transfers) <= len(own) <= 1, "A double or half commit", call)
        self.require(call.hooks_run in ([], transfers), "A hook ran without its commit", call)
        if call.ending in ("committed", "resolved: committed", "cancelled: committed"):
            self.require(own, "It did not commit, and said that it had", call)
        elif call.ending not in ("killed", "unknown", "cancelled: unknown"):
            self.require(not own, "It committed, and said that it had not", call)
        if call.ending in ("committed", "duplicate"):
            self.require(call.hooks_run == transfers, "A hook was lost", call)
            makers = [call.id] if transfers else [maker for maker, _ in payments]
            self.require(call.result in makers, "A duplicate got the wrong result", call)
        notes = " ".join(getattr(call.error, "__notes__", ()))
        if isinstance(call.error, InsufficientFunds | AlreadyPaid) and _COULD_NOT_LOOK not in notes:
            was_paid = any(at <= call.declined_at for _, at in payments)
            is_wrong = was_paid and call.order["retention"] is None
            self.require(not is_wrong, "A payment that had succeeded was said to have failed", call)

    def _check_messages(self, calls):
        committed = {
            (entry, number)
            for call in calls
            for entry in self._entries[call.id, "transfer"]
            for number in range(len(call.order["hooks"]))
        }
        self.counts["messages"] = len(committed)
        self.counts["discarded"] = len(self._discarded)
        self.require(
            self._started <= committed, "A message was invented", self._started - committed
        )
        for entry, number in sorted(committed - self._delivered):
            id_ = self._messages.get((entry, number))
            self.require(id_ in self._discarded, "A message was not delivered", entry, id_)


def _due(row):
    return row["written_at"] + row["wait_ms"] * 1000
