"""Random schemas with every kind of table layout and edge-case values."""

import random
from dataclasses import dataclass

from tests.support import LAYOUTS

# Few values, so that joins match and groups have several rows. Floats are binary fractions, whose sums are exact.
VALUES = {
    "int": ["-3", "0", "1", "2", "3", "4", "5", "6", "7", "8", "21", "101"],
    "unsigned": ["0", "1", "5", "9223372036854775808", "18446744073709551615"],
    "decimal": ["-1.50", "0.00", "1.00", "2.00", "3.33", "5.00", "12345678.91"],
    "double": ["-0.5e0", "0e0", "1e0", "2.25e0", "5e0", "1048576.125e0"],
    "float": ["-0.5e0", "1e0", "2.25e0", "1234567.875e0"],
    "text": ["''", "'a'", "'A'", "'a '", "'á'", "'b'", "'B'", "'a\\t'", "'it''s'", "'{0}'", "'%s\\\\'", "'5'", "'z'"],
    "exact": ["''", "'a'", "'A'", "'é'", "'b'", "'\"q\"'", "'🙂'", "'\\0'", "'null'", "'-00'"],
    "latin": ["''", "'a'", "'A'", "'b'", "'Z'", "'ü'"],
    "bytes": ["X''", "X'00'", "X'61'", "X'6120'", "X'FF00'", "X'27'"],
    "enum": ["'low'", "'high'", "'5'", "'mid'"],
    "set": ["''", "'z'", "'a'", "'z,a'", "'m'"],
    "bit": ["0", "1", "5", "255", "300"],
    "date": ["'0000-00-00'", "'1999-12-31'", "'2024-02-29'", "'2024-03-01'", "'2024-00-00'"],
    "datetime": ["'2024-02-29 00:00:00.000'", "'2024-02-29 23:59:59.999'", "'1000-01-01 00:00:00.000'"],
    "timestamp": ["'2024-03-31 01:30:00'", "'1971-01-01 00:00:01'", "'2037-01-01 12:00:00'", "'0000-00-00 00:00:00'"],
    "time": ["'-100:00:00.5'", "'-00:00:00.5'", "'00:00:00.0'", "'09:30:00.0'", "'838:59:59.0'"],
    "year": ["1901", "2024", "0"],
    "json": ["'1'", "'\"a\"'", "'null'", "'[1, 2.5]'", '\'{"k": "é"}\'', "'true'"],
}
TYPES = {
    "int": ["INT", "BIGINT", "TINYINT"],
    "unsigned": ["BIGINT UNSIGNED"],
    "decimal": ["DECIMAL(12,2)"],
    "double": ["DOUBLE"],
    "float": ["FLOAT"],
    "text": ["VARCHAR(8) COLLATE {collation}", "CHAR(8) COLLATE {collation}", "TEXT COLLATE {collation}"],
    "exact": ["VARCHAR(8) COLLATE utf8mb4_bin"],
    "latin": ["VARCHAR(8) CHARACTER SET latin1"],
    "bytes": ["VARBINARY(4)", "BLOB"],
    "enum": ["ENUM('low', 'mid', '5', 'high')"],
    "set": ["SET('z', 'a', 'm')"],
    "bit": ["BIT(9)"],
    "date": ["DATE"],
    "datetime": ["DATETIME(3)"],
    "timestamp": ["TIMESTAMP"],
    "time": ["TIME(1)"],
    "year": ["YEAR"],
    "json": ["JSON"],
}
TABLE_LAYOUTS = {
    "users": {"rule": "main", "key": "id"},
    "orders": {"rule": "main", "key": "k"},
    "items": {"parent": "orders", "key": "k"},
    "events": {"rule": "main", "key": "k"},
    "parts": {"rule": "other", "key": "id"},
    "logins": {"rule": "named", "key": "c_text"},
    "kinds": "broadcast",
    "notes": None,
}
_SPLITS = {"orders": ("id", 2), "events": ("id", 2), "logins": ("c_int", 3), "parts": (None, None)}
_TRIGGER_BODY = "FOR EACH ROW SET NEW.c_int = IF(NEW.c_int = 21, NEW.id, NEW.c_int + 1)"
_KEYS = {
    "orders": ", PRIMARY KEY (id), KEY (k)",
    "items": ", PRIMARY KEY (id), FOREIGN KEY (k) REFERENCES orders (id)",
    "events": "",
    "logins": ", PRIMARY KEY (id), KEY (c_text)",
}


@dataclass
class GeneratedSchema:
    rules: dict
    tables: dict
    columns: dict
    """For each table and view, the kind of each column."""
    script: list


def generate_schema(seed, is_mariadb, split=False):
    rng = random.Random(seed)
    small_layouts = [name for name in LAYOUTS if name != "hundred"]
    rules = {
        "main": LAYOUTS[rng.choice(small_layouts)],
        "other": LAYOUTS[rng.choice(small_layouts)],
        "named": LAYOUTS["hash"],
    }
    unpadded = "utf8mb4_general_nopad_ci" if is_mariadb else "utf8mb4_0900_ai_ci"
    collation = rng.choice(["utf8mb4_general_ci", "utf8mb4_unicode_ci", unpadded])
    schema = GeneratedSchema(rules, {name: layout for name, layout in TABLE_LAYOUTS.items() if layout}, {}, [])
    if split:
        for table, (key, part_count) in _SPLITS.items():
            split_options = {"key": key, "function": "routing_table", "tables": part_count}
            schema.tables[table] = schema.tables[table] | {"split": split_options if key else "buckets"}
        rules["other"] = LAYOUTS["one_each"] | {"buckets": 5}
    # A generator of its own, so that triggers don't change the rest of a seed's schema.
    trigger_tables = random.Random(f"{seed}/triggers").sample(sorted(TABLE_LAYOUTS), 3)
    order_ids = []
    for table in TABLE_LAYOUTS:
        kinds = {"id": "int", "k": "int", "c_int": "int", "c_text": "text"}
        kinds |= {f"c_{kind}": kind for kind in rng.sample(sorted(TYPES), 5)}
        types = {column: rng.choice(TYPES[kind]) for column, kind in kinds.items()}
        types |= {"id": "INT", "k": "INT"} | ({"c_text": TYPES["text"][0]} if table == "logins" else {})
        columns = ", ".join(f"{column} {sql.format(collation=collation)} NULL" for column, sql in types.items())
        keys = _KEYS.get(table, ", PRIMARY KEY (id)")
        schema.script.append(f"CREATE TABLE {table} ({columns.replace(' NULL', ' NOT NULL', 1)}{keys})")
        if table in trigger_tables and not (split and table in _SPLITS):  # A split table can't have triggers.
            schema.script.append(f"CREATE TRIGGER {table}_default BEFORE INSERT ON {table} {_TRIGGER_BODY}")
        schema.columns[table] = kinds
        ids = rng.sample(VALUES["int"], rng.randint(5, 12) if table == "orders" else rng.choice([0, 3, 8, 10, 12, 12]))
        order_ids = ids if table == "orders" else order_ids
        rows = [
            _generate_row(rng, kinds, {"id": row_id} | ({"k": rng.choice(order_ids)} if table == "items" else {}))
            for row_id in ids
        ]
        if rows:
            schema.script.append(f"INSERT INTO {table} VALUES {', '.join(rows)}")
    schema.script.append(
        "CREATE VIEW spending AS SELECT k AS id, COUNT(*) AS k, MAX(c_int) AS c_int FROM orders GROUP BY k"
    )
    schema.columns["spending"] = dict.fromkeys(("id", "k", "c_int"), "int")
    return schema


def _generate_row(rng, kinds, fixed_values):
    values = (
        fixed_values.get(column) or ("NULL" if rng.random() < 0.15 else rng.choice(VALUES[kind]))
        for column, kind in kinds.items()
    )
    return f"({', '.join(values)})"
