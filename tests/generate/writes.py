"""Random tables and writes. All tables have the same columns and few distinct values, so keys often conflict."""

from tests.support import LAYOUTS

TABLES = {
    "users": {"rule": "r", "key": "id"},
    "orders": {"rule": "r", "key": "ref"},
    "items": {"parent": "orders", "key": "ref"},
    "notes": {"parent": "items", "key": "ref"},
    "messages": {"rule": "r", "key": "id"},
    "tags": "broadcast",
}
PARENTS = {"users": None, "orders": "users", "items": "orders", "notes": "items", "messages": "users"}
PARENTS |= {"tags": None, "audits": "orders"}
UNIQUE_KEYS = ["KEY (code)", "UNIQUE (code)", "UNIQUE (code, n)", "UNIQUE (code(2))", "UNIQUE (ref, code)"]
UNIQUE_KEYS += [f"made VARCHAR(9) AS (REVERSE(code)) {kept}, UNIQUE (made)" for kept in ("STORED", "VIRTUAL")]
REFERENTIAL_ACTIONS = ["CASCADE", "CASCADE", "SET NULL", "RESTRICT"]
KEY_TYPES = {
    "BIGINT": ["{}"],
    "VARCHAR(9)": ["'k{}'", "'K{}'"],
    "INT UNSIGNED": ["{}", "'{}'"],
    "DATE": ["'2020-01-0{}'", "2020010{}"],
    "VARBINARY(4)": ["X'ff0{}'"],
    "ENUM('e1','e2','e3','e4','e5','e6','e7','e8','e9')": ["'e{}'", "'E{}'"],
    "DATETIME(3)": ["'2020-01-01 00:00:00.{}'"],
    "BINARY(3)": ["'b{}'"],
    "UUID": ["'123e4567-e89b-12d3-a456-42661417400{}'", "'123E4567E89B12D3A45642661417400{}'"],
}
"""For each shard key type, the literal templates that turn a digit into a value."""
INSERT_COLUMNS = "id, ref, boss, code, n"
TRIGGERS = [
    ("BEFORE INSERT", "SET NEW.price = NEW.price + 10 + COALESCE(NEW.n, 0)"),
    ("BEFORE INSERT", "SET NEW.ratio = COALESCE(CHAR_LENGTH(NEW.code), 0)"),
]
"""The (event, body) of triggers that use only their own row and set no key, as a sharded table's must."""
DIVERGENT_TRIGGERS = [
    ("BEFORE UPDATE", "SET NEW.price = NEW.price + 0.01"),
    ("BEFORE UPDATE", "SET NEW.ratio = OLD.price"),
    ("AFTER INSERT", "IF NEW.code LIKE '_5x' THEN SIGNAL SQLSTATE '45000'; END IF"),
    ("AFTER UPDATE", "IF NEW.code LIKE '_4x' THEN SIGNAL SQLSTATE '45000'; END IF"),
    ("BEFORE DELETE", "IF OLD.n = 1 THEN SIGNAL SQLSTATE '45000'; END IF"),
]
"""Triggers that some write paths don't yet fire as one server does. test_trigger_differences.py has examples."""


def build_create_table(
    table, unique, on_delete="CASCADE", on_update="CASCADE", key="BIGINT", primary=True, self_reference=False
):
    auto_increment = " AUTO_INCREMENT" if "INT" in key else ""
    parts = [f"id {key}{auto_increment} PRIMARY KEY" if primary else f"id {key}", f"ref {key}, boss {key}"]
    parts += ["code VARCHAR(9), n INT, price DECIMAL(6,2) DEFAULT 1.5, ratio FLOAT DEFAULT 0.1", unique]
    if parent := PARENTS[table]:
        parts.append(f"FOREIGN KEY (ref) REFERENCES {parent} (id) ON DELETE {on_delete} ON UPDATE {on_update}")
    if self_reference:
        parts.append(f"FOREIGN KEY (boss) REFERENCES {table} (id) ON DELETE SET NULL")
    return f"CREATE TABLE {table} ({', '.join(parts)})"


def generate_split_layouts(rng):
    """Return TABLES with each sharded table split by a random column."""
    sharded = [name for name, layout in TABLES.items() if "rule" in layout]
    splits = [{"key": rng.choice(INSERT_COLUMNS.split(", ")), "function": "hash_mod", "tables": 2} for _ in sharded]
    return TABLES | {name: TABLES[name] | {"split": split} for name, split in zip(sharded, splits, strict=True)}


class WriteGenerator:
    def __init__(self, rng, seed, is_mariadb):
        self.rng, self.uses_returning = rng, is_mariadb
        types = [name for name in KEY_TYPES if is_mariadb or name != "UUID"]
        self.key_type = types[seed % len(types)]
        self.rule = LAYOUTS[rng.choice(["hash", "ring", *["modulo", "runs", "range"] * ("INT" in self.key_type)])]

    def generate_definitions(self):
        rng = self.rng
        for table in PARENTS:
            primary = table in PARENTS.values() or rng.random() < 0.6
            self_reference = primary and rng.random() < 0.3
            yield build_create_table(
                table,
                rng.choice(UNIQUE_KEYS),
                *rng.choices(REFERENTIAL_ACTIONS, k=2),
                self.key_type,
                primary,
                self_reference,
            )

    def generate_triggers(self, triggers):
        for table in PARENTS:
            for index, (event, body) in enumerate(self.rng.sample(triggers, self.rng.randint(0, 2))):
                yield f"CREATE TRIGGER {table}_{index} {event} ON {table} FOR EACH ROW {body}"

    def generate_key(self):
        return self.rng.choice(KEY_TYPES[self.key_type]).format(self.rng.randint(1, 9))

    def generate_code(self):
        choice = self.rng.choice
        return choice(["NULL", *[f"'{choice('abAB')}{choice('12345')}{choice(['', 'x'])}'"] * 2])

    def generate_rows(self):
        """Generate a VALUES list with duplicate ids and references between its own rows."""
        choice = self.rng.choice
        ids = [self.generate_key() for _ in range(choice([1, 1, 2, 4]))]
        forms = choice([["{}"], ["{}", "COALESCE({})"]])
        return ", ".join(
            f"({choice(forms).format(choice(ids))}, {self.generate_key()},"
            f" {choice(['NULL', 'NULL', choice(ids), self.generate_key()])},"
            f" {self.generate_code()}, {choice('012')})"
            for _ in ids
        )

    def generate_statement(self):
        choice, key, code = self.rng.choice, self.generate_key, self.generate_code
        table = choice(list(PARENTS))
        into, rows = f"INTO {table} ({INSERT_COLUMNS})", f"VALUES {self.generate_rows()}"
        returning = choice(["", "", " RETURNING *"]) if self.uses_returning else ""
        select_sql = (
            f"SELECT a, a, NULL, b, c FROM (SELECT id a, code b, n c FROM users) u WHERE a > {key()} ORDER BY a"
        )
        duplicates_sql = f"SELECT {key()}, a, NULL, b, 1 FROM (SELECT id a, code b FROM users) u ORDER BY a LIMIT 3"
        column = choice(["code", "code", "ref", "boss"])
        upsert = f"ON DUPLICATE KEY UPDATE {column} = VALUES({column})"
        return choice(
            [
                f"INSERT {into} {rows}{returning}",
                f"INSERT IGNORE {into} {rows}",
                f"INSERT IGNORE {into} {rows}{returning}",
                f"INSERT {into} {rows} ON DUPLICATE KEY UPDATE price = price + 1{returning}",
                f"INSERT {into} {rows} {upsert}{returning}",
                f"INSERT IGNORE {into} {rows} {upsert}",
                f"INSERT {into} {duplicates_sql} {upsert}",
                f"REPLACE {into} {rows}{returning}",
                f"INSERT IGNORE {into} {select_sql}",
                f"UPDATE {table} SET ref = {key()} WHERE id = {key()}",
                f"UPDATE {table} SET id = {key()} WHERE id = {key()}",
                f"UPDATE {table} SET code = {code()} WHERE id = {key()}",
                f"UPDATE {table} SET ref = {choice([key(), 'NULL'])}, code = {code()}, n = 2 WHERE ref = {key()}",
                f"UPDATE {table} SET boss = {key()} WHERE code = {code()}",
                f"UPDATE {table} SET price = price + 1 WHERE ref IN ({key()}, {key()})",
                f"UPDATE {table} SET ratio = ratio * 3 ORDER BY id DESC, ref, boss, HEX(code), n, price, ratio LIMIT 2",
                f"UPDATE {table} t JOIN users u ON u.id = t.boss SET t.price = 7" if table != "users" else "DO 0",
                f"UPDATE {table} t JOIN tags g ON g.n = t.n SET t.price = 8" if table != "tags" else "DO 0",
                f"DELETE FROM {table} WHERE id = {key()}{returning}",
                f"DELETE FROM {table} WHERE code = {code()}",
            ]
        )
