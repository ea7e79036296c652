"""`spanner-retry outbox`."""

import argparse
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from .._cli.common import Databases, Refusal, add_command, add_names
from .._core.runtime.callables import printable
from .._core.runtime.drivers import THREADED, run_to_end
from .._stored.encoding import hash_of_key
from ._inspection import STATES, CannotChange, Outbox
from ._rows import Entry
from ._store import Store

_Action = Callable[[argparse.Namespace], Coroutine[Any, Any, None]]
_REQUEST_TIMEOUT = 15.0
_COLUMNS = "id", "name", "state", "deliveries", "created_at", "due_at", "last_error"


def add_to(commands: Any, databases: Databases) -> None:
    """Add the `outbox` command and its four actions to a parser's commands."""
    about = "look at the messages of durable hooks, and retry or discard them"
    parent = commands.add_parser("outbox", help=about, description=about)
    actions = parent.add_subparsers(dest="action", required=True)

    def add(name: str, about: str, run: _Action, purpose: str) -> Any:
        return add_command(
            actions, databases, name, about, lambda given: run_to_end(run(given)), purpose
        )

    to_read, to_change = "read the outbox of", "change the outbox of"
    status = add("status", "count the messages by state", _status, to_read)
    listing = add("list", "show each message", _list, to_read)
    retry = add("retry", "make messages due now", _retry, to_change)
    discard = add("discard", "delete messages for good", _discard, to_change)
    for command in status, listing:
        command.add_argument("--json", action="store_true", help="print JSON")
    listing.add_argument("--dead", action="store_true", help="only the dead ones")
    listing.add_argument("--order-key", metavar="KEY", help="only those with that key, in order")
    listing.add_argument("--arguments", action="store_true", help="also show the arguments")
    for command in retry, discard:
        command.add_argument("ids", nargs="*", metavar="ID")
        command.add_argument("--dead", action="store_true", help="all the dead ones")
    for command in listing, retry, discard:
        add_names(command)


async def _open(given: argparse.Namespace) -> Outbox:
    store = Store(given.databases.open(given.database, given.database_role), THREADED)
    store.request_timeout = _REQUEST_TIMEOUT
    return await Outbox.open(store)


async def _status(given: argparse.Namespace) -> None:
    """Print how many messages of each name are in each state."""
    outbox, oldest = await _open(given), 0.0
    by_name: dict[str, Counter[str]] = {}
    for entry in await outbox.entries():
        state = outbox.state_of(entry)
        by_name.setdefault(entry.name, Counter())[state] += 1
        if state == "due":
            oldest = max(oldest, (outbox.now - entry.due).total_seconds())
    names = {name: {s: by_name[name][s] for s in STATES} for name in sorted(by_name)}
    totals = {state: sum(counts[state] for counts in names.values()) for state in STATES}
    if given.json:
        print(json.dumps({**totals, "oldest_due_seconds": round(oldest, 3), "names": names}))
        return
    lines = [*names.items(), ("(all)", totals)]
    _print_table(["name", *STATES], [[name, *counts.values()] for name, counts in lines])
    if totals["due"]:
        print(f"The oldest due message has waited {oldest:.0f} s.")


async def _list(given: argparse.Namespace) -> None:
    """Print the chosen messages, as a table or as JSON."""
    outbox = await _open(given)
    if given.order_key is None:
        entries = await outbox.entries(only_dead=given.dead, names=given.names)
        entries.sort(key=lambda entry: entry.due)
    else:
        entries = await _with_the_order_key(outbox, given)
    messages = await outbox.describe(entries, arguments=given.arguments)
    columns = list(_COLUMNS)
    if any(message["blocked_by"] for message in messages):
        columns.append("blocked_by")
    if given.arguments:
        columns.append("arguments")
    if given.json:
        print(json.dumps(messages).replace("\x7f", "\\u007f"))  # The one that JSON leaves as it is.
    else:
        _print_table(columns, [[message[name] for name in columns] for message in messages])


async def _with_the_order_key(outbox: Outbox, given: argparse.Namespace) -> list[Entry]:
    """List one order key's messages. The key is tried as typed, and then tidied."""
    typed = given.order_key
    tidy = typed.strip().strip("'\"")
    if not tidy.strip():
        given.usage_error("--order-key must not be blank")
    spellings = [typed, tidy]
    with suppress(ValueError):
        spellings.append(str(UUID(tidy)))
    for key in dict.fromkeys(spellings):
        entries = await outbox.entries_of(hash_of_key(key, "--order-key"))
        if entries:
            break
    if given.dead:
        entries = [entry for entry in entries if outbox.state_of(entry) == "dead"]
    return [entry for entry in entries if given.names is None or entry.name in given.names]


async def _retry(given: argparse.Namespace) -> None:
    """Make the chosen messages due now."""
    _check_selection(given)
    if given.dead:
        count = await (await _open(given)).retry_the_dead(given.names)
    else:
        count = await _change(given, Outbox.retry)
    print(f"{count} message(s) are due again.")


async def _discard(given: argparse.Namespace) -> None:
    """Delete the chosen messages for good."""
    _check_selection(given)
    if not given.dead:
        count = await _change(given, Outbox.discard)
    elif given.names:
        count = await (await _open(given)).discard_the_dead(given.names)
    else:
        given.usage_error("--dead needs a --name, since discarding cannot be undone")
    print(f"{count} message(s) were discarded.")


def _check_selection(given: argparse.Namespace) -> None:
    if given.dead == bool(given.ids):
        given.usage_error("give either message ids or --dead")
    if given.names and not given.dead:
        given.usage_error("--name goes with --dead, not with message ids")


async def _change(
    given: argparse.Namespace, action: Callable[[Outbox, Sequence[str]], Awaitable[None]]
) -> int:
    """Tidy the typed ids, apply `action` to those messages, and return their number."""
    typed = " ".join(given.ids).lower().replace(",", " ").split()
    ids = list(dict.fromkeys(text.strip("'\"").replace("-", "") for text in typed))
    try:
        if not ids or not printable("".join(ids)).isalnum():
            raise CannotChange("a message id is 32 hexadecimal digits")
        await action(await _open(given), ids)
    except CannotChange as why:
        raise Refusal(f"{why}. Nothing was changed. See `spanner-retry outbox list`.") from None
    return len(ids)


def _print_table(header: Sequence[str], lines: list[list[object]]) -> None:
    cells = [[printable("-" if cell is None else str(cell)) for cell in line] for line in lines]
    cells.insert(0, [name.upper() for name in header])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    for *line, last in cells:
        print(*map(str.ljust, line, widths), last, sep="  ")
