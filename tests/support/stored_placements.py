"""The placements that tests/data/format-1-all-fields.json and format-1-defaults.jsonl hold."""

from dataclasses import replace
from datetime import date, datetime

from shardsql.metadata.catalog import Column, ColumnType, ForeignKey, GlobalIndex, Key, Table, View
from shardsql.metadata.placement import Alteration, DdlStep, Fence, Library, Move, Placement
from shardsql.metadata.schema import Address, Broadcast, Child, Sharded, Single, Split
from shardsql.rules import Rule


def build_placement_with_all_fields():
    """Build a placement in which each field of each stored class differs from its default at least once."""
    library, text = Library(datanode="dn1", database="shop__r_00_g1"), ColumnType(sql="char(2)", collation="ascii_bin")
    split = Split(key="created", rule=Rule(name="parts", function="hash_mod", libraries=("t0", "t1")), interleaved=True)
    sharded = Sharded(rule="r", key="user_id", ids="snowflake", id_column="id", split=split)
    table = Table(
        name="orders",
        layout=sharded,
        # One flag each, so that two flags can't be swapped unnoticed.
        columns=(
            Column(name="a", type=text, nullable=False),
            Column(name="b", type=text, auto_increment=True),
            Column(name="c", type=text, generated=True),
            Column(name="d", type=text, invisible=True),
            Column(name="e", type=text, uses_current_time=True),
            Column(name="f", type=text, on_update=True),
            Column(name="g", type=text, volatile=True),
        ),
        keys=(Key(name="k", columns=("a", "b"), prefixes=(1, None), unique=True),),
        foreign_keys=(
            ForeignKey(
                name="fk",
                table="orders",
                columns=("user_id",),
                parent="users",
                parent_columns=("id",),
                on_delete="CASCADE",
                server_enforced=True,
            ),
            ForeignKey(
                name="fk",
                table="orders",
                columns=("user_id",),
                parent="users",
                parent_columns=("id",),
                on_update="SET NULL",
                implied=True,
            ),
        ),
        indexes=(GlobalIndex(key="k", table="_index_1", columns=("a",)),),
        definition="CREATE TABLE orders",
        rule="r",
        owner="users",
        definition_version=11,
        write_version=12,
        orphaned=True,
        counter_id=13,
        triggers=(("audit", "CREATE TRIGGER audit"),),
    )
    view = View(
        name="recent", select="SELECT 1", definition="CREATE VIEW recent", definition_version=14, exists_on_home=True
    )
    address = Address(
        host="db1",
        port=3307,
        user="app",
        password="example",
        unix_socket="/run/mysql.sock",
        ssl_mode="verify_ca",
        ssl_ca="ca.pem",
        ssl_cert="cert.pem",
        ssl_key="key.pem",
    )
    return Placement(
        name="shop",
        id="0123456789abcdef",
        version=7,
        home="dn1",
        datanodes={"dn1": address, "dn2": None},
        collation="utf8mb4_bin",
        rules={
            "r": Rule(name="r", function="hash_mod", libraries=("dn1", "dn2"), exact_text=True, buckets=4),
            "days": Rule(
                name="days", function="range", libraries=("dn1", "dn2"), options={"bounds": [date(2026, 1, 2)]}
            ),
            "own": Rule(
                name="own",
                function="tests.support.stored_placements:choose_library",
                libraries=("dn1",),
                options={"since": datetime.fromisoformat("2026-01-02T03:04:05"), "pinned": {5: 0}},
            ),
        },
        databases={"r": ("shop__r_00_g1", "shop__r_01_g1")},
        layouts={
            "orders": sharded,
            "notes": Child(parent="orders", key="order_id", ids="uuid", id_column="note_id"),
            "rates": Broadcast(),
            "jobs": Single(),
        },
        tables={"orders": table},
        views={"recent": view},
        dropped_routing={"old": ("r", "integer")},
        routines={"FUNCTION F": "CREATE FUNCTION f"},
        alteration=Alteration(
            sql="ALTER TABLE orders FORCE",
            steps=(
                DdlStep(
                    libraries=(library,), sql="ALTER TABLE t0", table="t0", digests_before=("digest",), is_user_sql=True
                ),
            ),
            tables={"jobs": Table(name="jobs", layout=Single(), columns=())},
            views={"renamed": view},
            routines={"PROCEDURE P": "CREATE PROCEDURE p"},
            blocked_versions=(11, 12),
            settings={"sql_mode": "''"},
            id_floors={"orders": 100},
            is_tentative=True,
        ),
        move=Move(
            summary="move library 0",
            fences=(Fence(libraries=(library,), tables=("t0",)),),
            cleanup_steps=(DdlStep(libraries=(library,), sql="DROP TABLE t0", is_continuation=True),),
            vacated_libraries=(Library(datanode="dn3", database="shop__r_00_g0"),),
            nonmember_datanodes={"dn3": Address(host="db3")},
            switched=True,
        ),
        awaits_adoption=True,
    )


def build_placements_with_defaults():
    """Build placements that spell out the value which each omitted field has in format 1."""
    column = Column(
        name="a",
        type=ColumnType(sql="int", collation=None),
        nullable=True,
        auto_increment=False,
        generated=False,
        invisible=False,
        uses_current_time=False,
        on_update=False,
        volatile=False,
    )
    table = Table(
        name="t",
        layout=Sharded(rule="r", key="a", ids="segment", id_column=None, split=None),
        columns=(column,),
        keys=(),
        foreign_keys=(),
        indexes=(),
        definition="",
        rule=None,
        owner=None,
        definition_version=0,
        write_version=0,
        orphaned=False,
        counter_id=0,
        triggers=(),
    )
    foreign_key = ForeignKey(
        name="fk",
        table="orders",
        columns=("user_id",),
        parent="users",
        parent_columns=("id",),
        on_delete="RESTRICT",
        on_update="RESTRICT",
        server_enforced=False,
        implied=False,
    )
    address = Address(
        host="localhost",
        port=3306,
        user="root",
        password="",
        unix_socket=None,
        ssl_mode="preferred",
        ssl_ca=None,
        ssl_cert=None,
        ssl_key=None,
    )
    rule = Rule(name="parts", function="hash_mod", libraries=("t0",), options={}, exact_text=False, buckets=None)
    placement = Placement(
        name="shop",
        id="0123456789abcdef",
        version=1,
        home="dn1",
        datanodes={"dn1": address},
        collation="utf8mb4_bin",
        rules={},
        databases={},
        layouts={
            "split": Sharded(rule="r", key="a", split=Split(key="b", rule=rule, interleaved=False)),
            "child": Child(parent="t", key="a", ids="segment", id_column=None),
        },
        tables={"t": table, "u": replace(table, foreign_keys=(foreign_key,))},
        views={
            "v": View(
                name="v", select="SELECT 1", definition="CREATE VIEW v", definition_version=0, exists_on_home=False
            )
        },
        dropped_routing={},
        routines={},
        alteration=None,
        move=None,
        awaits_adoption=False,
    )
    step = DdlStep(libraries=(), sql="DO 0", table="", digests_before=(), is_user_sql=False, is_continuation=False)
    alteration = Alteration(
        sql="DO 0",
        steps=(step,),
        tables={},
        views={},
        routines={},
        blocked_versions=(),
        settings={},
        id_floors={},
        is_tentative=False,
    )
    move = Move(summary="", fences=(), cleanup_steps=(), vacated_libraries=(), nonmember_datanodes={}, switched=False)
    return [placement, replace(placement, alteration=alteration, move=move)]


def choose_library(key, library_count, **options):
    return 0
