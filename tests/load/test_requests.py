import pytest
from google.cloud.spanner_v1 import KeyRange, KeySet, types
from google.cloud.spanner_v1._helpers import _make_list_value_pbs, _make_value_pb
from hypothesis import given
from hypothesis import strategies as st

from spanner_retry._load.learning import requests


def sql(text, **params):
    message = types.ExecuteSqlRequest.pb()(sql=text)
    for name, value in params.items():
        message.params.fields[name].CopyFrom(_make_value_pb(value))
    return message


def read(*keys, **fields):
    fields.setdefault("key_set", KeySet(list(keys))._to_pb())
    return types.ReadRequest.pb(types.ReadRequest(table="T", **fields))


def commit(*rows, kind="update", table="t"):
    write = types.Mutation.Write(table=table, values=_make_list_value_pbs(rows))
    return types.CommitRequest.pb(types.CommitRequest(mutations=[types.Mutation(**{kind: write})]))


@pytest.mark.parametrize(
    "text",
    [
        "SELECT a FROM t WHERE id = @id",
        "  select a,b\nfrom T\twhere ID=7 ; ",
        "SELECT * FROM `t` AS x WHERE (x.id = '7') ORDER BY x.a DESC LIMIT 21",
        'SELECT "t"."a" AS t_a FROM "t" WHERE "t"."id" = $1',
        'SELECT COALESCE(a, 0) FROM t x WHERE id = "7"',
        "-- FOR UPDATE\n/* a JOIN */ SELECT 'from u' FROM t WHERE id IN (@id) /*app='x'*/",
        "SELECT a FROM t WHERE id IN UNNEST(@ids)",
    ],
)
def test_a_look_up_is_understood_however_it_is_typed(text):
    assert requests.read_by(sql(text, id=7, p1=7, ids=[7])) == ("t", ["7"], 1)


@pytest.mark.parametrize(
    "request_",
    [
        *map(
            sql,
            [
                "SELECT a FROM t",
                "SELECT a FROM t WHERE id > 7",
                "SELECT a FROM t WHERE id = 7 OR id = 8",
                "SELECT a FROM t WHERE id = @missing",
                "SELECT a FROM t WHERE id = 7 FOR UPDATE",
                "SELECT a FROM t WHERE id = 7 ORDER BY a for\nupdate",
                "@{LOCK_SCANNED_RANGES=shared} SELECT a FROM t WHERE id = 7",
                "/*@ optimizer_version=1 */ SELECT a FROM t WHERE id = 7",
                "SELECT /*@ scan_method=row */ a FROM t WHERE id = 7",
                "SELECT @{x=y} a FROM t WHERE id = 7",
                "SELECT a FROM t@{FORCE_INDEX=i} WHERE id = 7",
                "SELECT a FROM t, u WHERE id = 7",
                "SELECT a FROM t JOIN u USING (b) WHERE id = 7",
                "SELECT (SELECT b FROM u), a FROM t WHERE id = 7",
                "SELECT a FROM t WHERE id IN (SELECT b FROM u WHERE c = 7)",
                "SELECT a FROM t WHERE id = 7 UNION ALL SELECT a FROM u WHERE id = 7",
                "SELECT a, # it's a\n (SELECT b FROM u) # u's b\n FROM t WHERE id = 7",
                "SELECT a FROM t WHERE id = 7--\r FOR UPDATE",
                "SELECT $$--$$ FROM u JOIN t USING (b) --\n FROM t WHERE id = 7",
                "WITH t AS (SELECT 1 id) SELECT id FROM t WHERE id = 7",
                "UPDATE t SET a = 1 WHERE id = 7 THEN RETURN a",
                "SELECT a FROM t WHERE id = 7" + " " * 20_000,
            ],
        ),
        read([7], lock_hint="LOCK_HINT_SHARED"),
        read(key_set=KeySet(all_=True)._to_pb()),
        read(key_set=KeySet([[7]], [KeyRange(start_closed=[1], end_open=[5])])._to_pb()),
    ],
)
def test_anything_else_is_left_alone(request_):
    assert requests.read_by(request_) is None


BY_NAME = sql("SELECT id FROM t WHERE name = 'ann'")
DEBIT = sql("UPDATE t SET a = a - @by WHERE t.id = @id", by=1, id=7)


@pytest.mark.parametrize(
    ("reads", "write", "expected"),
    [
        ([read([7])], commit([7, 0]), [True]),
        ([read([7])], commit([0, 7]), [True]),
        ([read([7])], commit([7, 0], table="u"), [False]),
        ([read([7])], commit([7, 0], kind="insert"), [False]),
        ([read([1]), read([7])], commit([7, 1]), [False, True]),
        ([read([1], [7])], commit([7, 1]), [False]),
        ([read([1], [7])], commit([7, 1], [1, 7]), [True]),
        ([read(["a", 1]), read(["a", 7])], commit(["a", 7, 1]), [False, True]),
        ([read([1]), read([7])], DEBIT, [False, True]),
        ([read([7])], sql("delete from T where id = 7"), [True]),
        ([BY_NAME], DEBIT, [True]),
        ([BY_NAME], sql("UPDATE t SET a = 7 WHERE id = 8"), [False]),
    ],
)
def test_which_reads_were_written_back(reads, write, expected):
    writes, rows = list(requests.written_by(write)), [requests.read_by(each) for each in reads]
    first_rows = [["7"] if each is BY_NAME else [] for each in reads]
    pairs = zip(rows, first_rows, strict=True)
    found = [requests.writes_back(writes, *pair, rows) for pair in pairs]
    assert found == expected


WORDS = "select from where t id = 7 @id $1 ' \" ( ) , and in update set /* */ -- \n ; . @{"


@given(st.lists(st.sampled_from(WORDS.split(" ")) | st.text(max_size=2), max_size=12))
def test_no_text_upsets_it(words):
    for start in "", "SELECT a FROM t WHERE ", "UPDATE t SET a = 1 WHERE id = ":
        request = sql(start + " ".join(words), id=7)
        for rows in filter(None, [requests.read_by(request), *requests.written_by(request)]):
            assert rows.values and rows.width
