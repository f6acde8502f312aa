"""The stored name and stored default of every field of every class in a placement.

The strings and the defaults here are format 1, and never change. The Python names may.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardsql.metadata.catalog import Column, ColumnType, ForeignKey, GlobalIndex, Key, Table, View
from shardsql.metadata.placement import Alteration, DdlStep, Fence, Move, Placement
from shardsql.metadata.schema import Address, Broadcast, Child, Sharded, Single, Split

Fields = Mapping[str, Any]
"""Values by their stored names."""


@dataclass(frozen=True)
class StoredClass[T]:
    """How the instances of one class are stored."""

    tag: str
    python_class: type[T]
    encode: Callable[[T], Fields]
    decode: Callable[[Fields], T]
    defaults: Fields = field(default_factory=dict)
    """A field with this value is not stored."""


def _encode_placement(placement: Placement) -> Fields:
    return {
        "name": placement.name,
        "id": placement.id,
        "version": placement.version,
        "home": placement.home,
        "datanodes": placement.datanodes,
        "collation": placement.collation,
        "rules": placement.rules,
        "databases": placement.databases,
        "layouts": placement.layouts,
        "tables": placement.tables,
        "views": placement.views,
        "dropped": placement.dropped_routing,
        "routines": placement.routines,
        "alteration": placement.alteration,
        "move": placement.move,
        "unadopted": placement.awaits_adoption,
    }


def _decode_placement(stored: Fields) -> Placement:
    return Placement(
        name=stored["name"],
        id=stored["id"],
        version=stored["version"],
        home=stored["home"],
        datanodes=stored["datanodes"],
        collation=stored["collation"],
        rules=stored["rules"],
        databases=stored["databases"],
        layouts=stored["layouts"],
        tables=stored.get("tables", {}),
        views=stored.get("views", {}),
        dropped_routing=stored.get("dropped", {}),
        routines=stored.get("routines", {}),
        alteration=stored["alteration"],
        move=stored["move"],
        awaits_adoption=stored["unadopted"],
    )


def _encode_alteration(alteration: Alteration) -> Fields:
    return {
        "sql": alteration.sql,
        "steps": alteration.steps,
        "tables": alteration.tables,
        "views": alteration.views,
        "routines": alteration.routines,
        "held": alteration.blocked_versions,
        "settings": alteration.settings,
        "counters": alteration.id_floors,
        "on_trial": alteration.is_tentative,
    }


def _decode_alteration(stored: Fields) -> Alteration:
    return Alteration(
        sql=stored["sql"],
        steps=stored["steps"],
        tables=stored["tables"],
        views=stored["views"],
        routines=stored["routines"],
        blocked_versions=stored["held"],
        settings=stored["settings"],
        id_floors=stored.get("counters", {}),
        is_tentative=stored["on_trial"],
    )


def _encode_move(move: Move) -> Fields:
    return {
        "summary": move.summary,
        "fences": move.fences,
        "clearing": move.cleanup_steps,
        "vacated": move.vacated_libraries,
        "outsiders": move.nonmember_datanodes,
        "switched": move.switched,
    }


def _decode_move(stored: Fields) -> Move:
    return Move(
        summary=stored["summary"],
        fences=stored["fences"],
        cleanup_steps=stored["clearing"],
        vacated_libraries=stored["vacated"],
        nonmember_datanodes=stored["outsiders"],
        switched=stored["switched"],
    )


def _encode_fence(fence: Fence) -> Fields:
    return {"libraries": fence.libraries, "tables": fence.tables}


def _decode_fence(stored: Fields) -> Fence:
    return Fence(libraries=stored["libraries"], tables=stored["tables"])


def _encode_step(step: DdlStep) -> Fields:
    return {
        "libraries": step.libraries,
        "sql": step.sql,
        "table": step.table,
        "before": step.digests_before,
        "users_text": step.is_user_sql,
        "continues": step.is_continuation,
    }


def _decode_step(stored: Fields) -> DdlStep:
    return DdlStep(
        libraries=stored["libraries"],
        sql=stored["sql"],
        table=stored["table"],
        digests_before=stored["before"],
        is_user_sql=stored["users_text"],
        is_continuation=stored["continues"],
    )


def _encode_address(address: Address) -> Fields:
    return {
        "host": address.host,
        "port": address.port,
        "user": address.user,
        "password": address.password,
        "unix_socket": address.unix_socket,
        "ssl_mode": address.ssl_mode,
        "ssl_ca": address.ssl_ca,
        "ssl_cert": address.ssl_cert,
        "ssl_key": address.ssl_key,
    }


def _decode_address(stored: Fields) -> Address:
    return Address(
        host=stored["host"],
        port=stored["port"],
        user=stored["user"],
        password=stored["password"],
        unix_socket=stored["unix_socket"],
        ssl_mode=stored["ssl_mode"],
        ssl_ca=stored["ssl_ca"],
        ssl_cert=stored["ssl_cert"],
        ssl_key=stored["ssl_key"],
    )


def _encode_sharded(sharded: Sharded) -> Fields:
    return {
        "rule": sharded.rule,
        "key": sharded.key,
        "ids": sharded.ids,
        "id_column": sharded.id_column,
        "split": sharded.split,
    }


def _decode_sharded(stored: Fields) -> Sharded:
    return Sharded(
        rule=stored["rule"], key=stored["key"], ids=stored["ids"], id_column=stored["id_column"], split=stored["split"]
    )


def _encode_split(split: Split) -> Fields:
    return {"key": split.key, "rule": split.rule, "dealt": split.interleaved}


def _decode_split(stored: Fields) -> Split:
    return Split(key=stored["key"], rule=stored["rule"], interleaved=stored["dealt"])


def _encode_child(child: Child) -> Fields:
    return {"parent": child.parent, "key": child.key, "ids": child.ids, "id_column": child.id_column}


def _decode_child(stored: Fields) -> Child:
    return Child(parent=stored["parent"], key=stored["key"], ids=stored["ids"], id_column=stored["id_column"])


def _encode_table(table: Table) -> Fields:
    return {
        "name": table.name,
        "layout": table.layout,
        "columns": table.columns,
        "keys": table.keys,
        "foreign_keys": table.foreign_keys,
        "indexes": table.indexes,
        "definition": table.definition,
        "rule": table.rule,
        "owner": table.owner,
        "stamp": table.definition_version,
        "write_stamp": table.write_version,
        "orphaned": table.orphaned,
        "counter": table.counter_id,
        "triggers": table.triggers,
    }


def _decode_table(stored: Fields) -> Table:
    return Table(
        name=stored["name"],
        layout=stored["layout"],
        columns=stored["columns"],
        keys=stored["keys"],
        foreign_keys=stored["foreign_keys"],
        indexes=stored["indexes"],
        definition=stored["definition"],
        rule=stored["rule"],
        owner=stored["owner"],
        definition_version=stored["stamp"],
        write_version=stored["write_stamp"],
        orphaned=stored["orphaned"],
        counter_id=stored["counter"],
        triggers=stored["triggers"],
    )


def _encode_view(view: View) -> Fields:
    return {
        "name": view.name,
        "select": view.select,
        "definition": view.definition,
        "stamp": view.definition_version,
        "native": view.exists_on_home,
    }


def _decode_view(stored: Fields) -> View:
    return View(
        name=stored["name"],
        select=stored["select"],
        definition=stored["definition"],
        definition_version=stored["stamp"],
        exists_on_home=stored["native"],
    )


def _encode_column(column: Column) -> Fields:
    return {
        "name": column.name,
        "type": column.type,
        "nullable": column.nullable,
        "auto_increment": column.auto_increment,
        "generated": column.generated,
        "invisible": column.invisible,
        "clock": column.uses_current_time,
        "on_update": column.on_update,
        "volatile": column.volatile,
    }


def _decode_column(stored: Fields) -> Column:
    return Column(
        name=stored["name"],
        type=stored["type"],
        nullable=stored["nullable"],
        auto_increment=stored["auto_increment"],
        generated=stored["generated"],
        invisible=stored["invisible"],
        uses_current_time=stored["clock"],
        on_update=stored["on_update"],
        volatile=stored["volatile"],
    )


def _encode_column_type(column_type: ColumnType) -> Fields:
    return {"sql": column_type.sql, "collation": column_type.collation}


def _decode_column_type(stored: Fields) -> ColumnType:
    return ColumnType(sql=stored["sql"], collation=stored["collation"])


def _encode_key(key: Key) -> Fields:
    return {"name": key.name, "columns": key.columns, "prefixes": key.prefixes, "unique": key.unique}


def _decode_key(stored: Fields) -> Key:
    return Key(name=stored["name"], columns=stored["columns"], prefixes=stored["prefixes"], unique=stored["unique"])


def _encode_foreign_key(foreign_key: ForeignKey) -> Fields:
    return {
        "name": foreign_key.name,
        "table": foreign_key.table,
        "columns": foreign_key.columns,
        "parent": foreign_key.parent,
        "parent_columns": foreign_key.parent_columns,
        "on_delete": foreign_key.on_delete,
        "on_update": foreign_key.on_update,
        "native": foreign_key.server_enforced,
        "implied": foreign_key.implied,
    }


def _decode_foreign_key(stored: Fields) -> ForeignKey:
    return ForeignKey(
        name=stored["name"],
        table=stored["table"],
        columns=stored["columns"],
        parent=stored["parent"],
        parent_columns=stored["parent_columns"],
        on_delete=stored["on_delete"],
        on_update=stored["on_update"],
        server_enforced=stored["native"],
        implied=stored["implied"],
    )


def _encode_global_index(global_index: GlobalIndex) -> Fields:
    return {"key": global_index.key, "table": global_index.table, "columns": global_index.columns}


def _decode_global_index(stored: Fields) -> GlobalIndex:
    return GlobalIndex(key=stored["key"], table=stored["table"], columns=stored["columns"])


STORED_CLASSES: tuple[StoredClass[Any], ...] = (
    StoredClass(
        "placement",
        Placement,
        _encode_placement,
        _decode_placement,
        {"alteration": None, "move": None, "unadopted": False},
    ),
    StoredClass("alteration", Alteration, _encode_alteration, _decode_alteration, {"on_trial": False}),
    StoredClass("move", Move, _encode_move, _decode_move, {"switched": False}),
    StoredClass("fence", Fence, _encode_fence, _decode_fence),
    StoredClass(
        "step",
        DdlStep,
        _encode_step,
        _decode_step,
        {"table": "", "before": (), "users_text": False, "continues": False},
    ),
    StoredClass(
        "address",
        Address,
        _encode_address,
        _decode_address,
        {
            "host": "localhost",
            "port": 3306,
            "user": "root",
            "password": "",
            "unix_socket": None,
            "ssl_mode": "preferred",
            "ssl_ca": None,
            "ssl_cert": None,
            "ssl_key": None,
        },
    ),
    StoredClass(
        "sharded", Sharded, _encode_sharded, _decode_sharded, {"ids": "segment", "id_column": None, "split": None}
    ),
    StoredClass("split", Split, _encode_split, _decode_split, {"dealt": False}),
    StoredClass("child", Child, _encode_child, _decode_child, {"ids": "segment", "id_column": None}),
    StoredClass("broadcast", Broadcast, lambda _: {}, lambda _: Broadcast()),
    StoredClass("single", Single, lambda _: {}, lambda _: Single()),
    StoredClass(
        "table",
        Table,
        _encode_table,
        _decode_table,
        {
            "keys": (),
            "foreign_keys": (),
            "indexes": (),
            "definition": "",
            "rule": None,
            "owner": None,
            "stamp": 0,
            "write_stamp": 0,
            "orphaned": False,
            "counter": 0,
            "triggers": (),
        },
    ),
    StoredClass("view", View, _encode_view, _decode_view, {"stamp": 0, "native": False}),
    StoredClass(
        "column",
        Column,
        _encode_column,
        _decode_column,
        {
            "nullable": True,
            "auto_increment": False,
            "generated": False,
            "invisible": False,
            "clock": False,
            "on_update": False,
            "volatile": False,
        },
    ),
    StoredClass("type", ColumnType, _encode_column_type, _decode_column_type, {"collation": None}),
    StoredClass("key", Key, _encode_key, _decode_key),
    StoredClass(
        "foreign_key",
        ForeignKey,
        _encode_foreign_key,
        _decode_foreign_key,
        {"on_delete": "RESTRICT", "on_update": "RESTRICT", "native": False, "implied": False},
    ),
    StoredClass("global_index", GlobalIndex, _encode_global_index, _decode_global_index),
)
