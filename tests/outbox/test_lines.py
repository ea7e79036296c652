"""The rows that keep order, and what an operator's commands make of them."""

import pytest

from spanner_retry import run_with_retry
from spanner_retry.outbox import Relay

from .kit import stored
from .test_order import fails_on, id_of, ordered, series, table

pytestmark = pytest.mark.with_tables
LINE = "SELECT head_id, tail_id, blocks, emptied_at IS NOT NULL FROM spanner_retry_lines"
EMPTY = [[None, None, 0, True]]


def by_hand(database, *statements):
    run_with_retry(database, lambda txn: txn.batch_update(list(statements)))


def delete_by_hand(database, id_):
    tables = "spanner_retry_outbox", "spanner_retry_places"
    by_hand(database, *[f"DELETE {name} WHERE id = '{id_}'" for name in tables])


def behind_a_dead_head(database, count):
    """Returns the hook, which works from now on, and the ids of its messages."""
    mail = ordered(then=(then := fails_on("a0")))
    mail.queue(database, *series("a", count))
    Relay(database).drain()
    then.names.clear(), mail.sent.clear()
    return mail, [id_of(database, to) for to in series("a", count)]


@pytest.mark.parametrize("count", [1, 3])
def test_a_line_can_expire_only_while_it_is_empty(direct, outbox, count):
    _, ids = behind_a_dead_head(direct, count)
    assert table(direct, LINE) == [[ids[0], ids[-1], int(count > 1), False]]
    outbox("retry", ids[0])
    assert Relay(direct).drain() == count
    assert table(direct, LINE) == EMPTY


def test_the_messages_of_a_key_are_listed_in_order_across_pages(direct, outbox):
    mail, names = ordered(), series("a", 201)
    for commit in names[:199], names[199:], ["b0"]:  # The first page ends in the second commit.
        mail.queue(direct, *commit)
    listed = outbox("list", "--order-key", "a", "--arguments", "--json")
    assert [each["arguments"].split('"')[3] for each in listed] == series("a", 201)
    assert [each["blocked_by"] for each in listed] == [None, *[listed[0]["id"]] * 200]


@pytest.mark.parametrize("admitted", [True, False])
def test_retry_leaves_a_sound_line_alone(direct, outbox, admitted):
    if admitted:
        behind_a_dead_head(direct, 2)
    else:
        ordered().queue(direct, "a0", "a1")
    by_hand(direct, "UPDATE spanner_retry_lines SET blocks = 7 WHERE TRUE")  # A new row has 1.
    outbox("retry", id_of(direct, "a0"))
    assert table(direct, "SELECT blocks FROM spanner_retry_lines") == ([[7]] if admitted else [])


@pytest.mark.parametrize("head", ["0" * 32, "f" * 32])
def test_retry_mends_a_line_that_names_another_head(direct, outbox, head):
    mail, ids = behind_a_dead_head(direct, 3)
    by_hand(direct, f"UPDATE spanner_retry_lines SET head_id = '{head}' WHERE TRUE")
    outbox("retry", ids[0])
    Relay(direct).drain()
    assert mail.sent == series("a", 3)


def test_retry_does_not_mend_a_line_in_a_later_format(direct, outbox):
    _, ids = behind_a_dead_head(direct, 3)
    delete_by_hand(direct, ids[0])
    by_hand(direct, "UPDATE spanner_retry_lines SET format_version = 9 WHERE TRUE")
    with pytest.raises(SystemExit, match="is blocked"):
        outbox("retry", ids[1])
    assert table(direct, "SELECT format_version FROM spanner_retry_lines") == [[9]]


def test_a_mended_line_forgets_its_link_to_a_message_that_is_gone(direct, outbox):
    mail, ids = behind_a_dead_head(direct, 3)
    delete_by_hand(direct, ids[2])
    by_hand(direct, "DELETE spanner_retry_lines WHERE TRUE")
    outbox("retry", ids[0])
    Relay(direct).drain()
    assert (mail.sent, table(direct, LINE)) == (["a0", "a1"], EMPTY)


def test_a_message_that_was_copied_in_without_its_place_is_delivered(direct):
    (mail := ordered()).queue(direct, "a0")
    by_hand(direct, "DELETE spanner_retry_places WHERE TRUE")
    mail.queue(direct, "b0", "b1")
    Relay(direct).drain()
    assert (sorted(mail.sent), stored(direct)) == (["a0", "b0", "b1"], [])


@pytest.mark.parametrize("change", ["discarded", "deleted, and the line mended"])
def test_a_relay_does_not_follow_a_link_that_has_changed_since_it_read_it(direct, outbox, change):
    def then(to):
        if to == "a2":
            following = id_of(direct, "a3")
            if change == "discarded":
                outbox("discard", following)
            else:
                delete_by_hand(direct, following)
                by_hand(direct, "DELETE spanner_retry_lines WHERE TRUE")
                mail.queue(direct, "a6")
                outbox("discard", id_of(direct, "a6"))  # That admits its key's messages anew.

    (mail := ordered(then=then)).queue(direct, *series("a", 6))
    Relay(direct).drain()
    assert (mail.sent, table(direct, LINE)) == (["a0", "a1", "a2", "a4", "a5"], EMPTY)
