"""DDL and reflection, compared with an unsharded server."""

import re

import pytest

from shardsql.error_codes import ER_NOT_SUPPORTED_YET
from tests.support import LAYOUTS, assert_same, capture_outcome, query
from tests.support.libraries import assert_libraries_consistent

UNSAFE_FUNCTION_ERROR = 1674
"""MySQL itself refuses to add a column whose default is UUID()."""
TABLES = {
    "users": {"rule": "r", "key": "id"},
    "orders": {"rule": "r", "key": "user_id"},
    "items": {"parent": "orders", "key": "order_id"},
    "products": "broadcast",
    "twin": {"rule": "r", "key": "id"},
    "words": {"rule": "r", "key": "word"},
    "copied": "broadcast",
}
SETUP_SCRIPT = """
CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(20), email VARCHAR(40), age INT)
CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(20))
CREATE TABLE orders (id INT PRIMARY KEY, user_id INT NOT NULL, product_id INT, code VARCHAR(10))
CREATE TABLE items (id INT PRIMARY KEY, order_id INT NOT NULL, note VARCHAR(10))
CREATE TABLE notes (id INT PRIMARY KEY, body VARCHAR(20))
INSERT INTO users VALUES (1,'a','a@x',10), (2,'b','b@x',20), (3,'same','c@x',NULL), (4,'same','d@x',400), (5,'e',NULL,5)
INSERT INTO products VALUES (1,'p'), (2,'p')
INSERT INTO orders VALUES (10,1,1,'01'), (11,2,2,'1'), (12,3,1,'3'), (13,3,NULL,'4'), (14,9,7,NULL)
INSERT INTO items VALUES (100,10,'x'), (101,11,'y'), (102,13,'z')
INSERT INTO notes VALUES (1,'n'), (2,'n')
"""

# One statement a line, run on the shop. It must succeed, unless it begins with `!`, when both must fail alike,
# or with `?`, when the two kinds of server differ, or with `-`, when shardsql alone gets it and must refuse it.
CASES = {
    "create": """
        !CREATE TABLE users (id INT)
        CREATE TABLE IF NOT EXISTS users (id INT)
        !CREATE TABLE twin (id INT, id INT)
        !CREATE TABLE twin (id INT); DROP TABLE notes
        CREATE TABLE {db}.twin LIKE {db}.users
        INSERT INTO twin SELECT * FROM users
        CREATE TABLE copied (LIKE products)
        CREATE TABLE `we``ird {{name}} %s` (`a b` INT COMMENT 'it''s, (odd) \\\\', `é` ENUM('a,b', 'c)') DEFAULT 'c)')
        INSERT INTO `we``ird {{name}} %s` (`a b`) VALUES (1)
        -CREATE TABLE words (word VARCHAR(9)) ENGINE=MyISAM
        -CREATE TABLE words (word DOUBLE)
        -CREATE TABLE mysql.t (id INT)
        -CREATE DATABASE another
        CREATE DATABASE IF NOT EXISTS {db}
        !CREATE NONSENSE x
    """,
    "create_as_select": """
        CREATE TABLE twin (PRIMARY KEY (id), UNIQUE (email)) AS SELECT id, email FROM users
        !INSERT INTO twin VALUES (77, 'a@x')
        CREATE TABLE IF NOT EXISTS twin AS SELECT id, email FROM users
        CREATE TABLE totals (most INT NOT NULL) SELECT MAX(id) AS most, COUNT(*) AS n FROM orders
        SET @least = 2
        CREATE TABLE copied AS (SELECT id, name FROM users WHERE id > @least ORDER BY id LIMIT 2)
        !CREATE TABLE words (word VARCHAR(20) PRIMARY KEY) SELECT name AS word FROM users
        CREATE TABLE words (word VARCHAR(20) PRIMARY KEY) REPLACE SELECT name AS word FROM users
        ?CREATE TABLE whole AS TABLE users
        CREATE TABLE common AS WITH c AS (SELECT id FROM users) SELECT * FROM c
    """,
    "auto_increment": """
        CREATE TABLE twin (id INT AUTO_INCREMENT PRIMARY KEY, n INT) AUTO_INCREMENT=500
        CREATE TABLE counted (id INT AUTO_INCREMENT PRIMARY KEY) AUTO_INCREMENT=70
        INSERT INTO twin (n) VALUES (1), (2)
        INSERT INTO counted VALUES (NULL)
        ALTER TABLE twin AUTO_INCREMENT=9000
        ALTER TABLE counted AUTO_INCREMENT=90
        INSERT INTO twin (n) VALUES (3)
        INSERT INTO counted VALUES (NULL)
        SELECT * FROM twin
        TRUNCATE twin
        INSERT INTO twin (n) VALUES (4)
        ALTER TABLE users MODIFY id INT AUTO_INCREMENT
        INSERT INTO users (name) VALUES ('next')
        ALTER TABLE users RENAME COLUMN name TO title
    """,
    "columns": """
        ALTER TABLE users ADD city VARCHAR(9) DEFAULT 'x' AFTER id, ADD (p INT, q INT NOT NULL)
        ALTER TABLE users MODIFY age BIGINT FIRST, DROP COLUMN p, CHANGE q r TINYINT
        INSERT INTO users VALUES (33, 6, 'y', 'f', 'f@x', 1)
        ALTER TABLE users ALTER city SET DEFAULT 'z', COMMENT 'people'
        ALTER TABLE users ADD twice INT AS (age * 2) STORED
        ALTER TABLE products ADD price DECIMAL(6,2) NOT NULL DEFAULT 1.5, ALGORITHM=COPY
        ALTER TABLE notes ADD seen BOOL
        ALTER TABLE orders MODIFY user_id BIGINT NOT NULL
        SELECT * FROM items WHERE id = 102
        !INSERT INTO items VALUES (101, 10, 'again')
        ALTER TABLE orders CHANGE id number INT, ENGINE=InnoDB
        SELECT * FROM orders WHERE number = 12
        ALTER TABLE users CONVERT TO CHARACTER SET latin1
        ALTER TABLE users
        !ALTER TABLE users DROP COLUMN missing
        !ALTER TABLE missing ADD x INT
    """,
    "rows_that_do_not_fit": """
        !ALTER TABLE users MODIFY age TINYINT
        !ALTER TABLE users MODIFY email VARCHAR(40) NOT NULL
        !ALTER TABLE users ADD CONSTRAINT young CHECK (age < 100)
        !ALTER TABLE users ADD UNIQUE (name)
        !ALTER TABLE users ADD UNIQUE (email), MODIFY age TINYINT
        !ALTER TABLE users ADD x INT NOT NULL, ADD UNIQUE (x)
        !CREATE UNIQUE INDEX u ON orders (user_id)
        !ALTER TABLE products ADD UNIQUE (name)
        !ALTER TABLE notes ADD UNIQUE (body)
        !ALTER TABLE notes MODIFY body INT
        ?ALTER TABLE orders ADD day DATE NOT NULL
        ?CREATE INDEX f ON users ((CAST(name AS SIGNED)))
        INSERT INTO users (id, name) VALUES (6, 'same')
    """,
    "values_that_place_rows": """
        -ALTER TABLE users MODIFY id VARCHAR(9)
        -ALTER TABLE orders CHANGE user_id product_id INT, CHANGE product_id user_id INT
        -ALTER TABLE orders DROP user_id, ADD user_id INT NOT NULL
        -ALTER TABLE orders ADD n INT AUTO_INCREMENT UNIQUE
        -ALTER TABLE products ADD token CHAR(36) DEFAULT (UUID())
        DELETE FROM users
        INSERT INTO users (id) VALUES (0)
        -ALTER TABLE users MODIFY id INT AUTO_INCREMENT
        INSERT INTO users (id) VALUES (300)
        SET sql_mode = ''
        -ALTER TABLE users MODIFY id TINYINT
        ALTER TABLE users MODIFY id SMALLINT
        SELECT * FROM users WHERE id = 300
    """,
    "indexes": """
        CREATE INDEX by_age ON users (age DESC, name(3))
        ALTER TABLE users RENAME INDEX by_age TO ages, ADD INDEX (name)
        DROP INDEX ages ON {db}.users
        CREATE UNIQUE INDEX by_email ON users (email)
        !INSERT INTO users VALUES (6, 'f', 'A@X', 1)
        ALTER TABLE users MODIFY email VARCHAR(60) COLLATE utf8mb4_bin
        INSERT INTO users VALUES (6, 'f', 'A@X', 1)
        SELECT id FROM users WHERE email = 'A@X'
        !ALTER TABLE users MODIFY email VARCHAR(60) COLLATE utf8mb4_general_ci
        ALTER TABLE users RENAME COLUMN email TO address
        SELECT id FROM users WHERE address = 'b@x'
        ALTER TABLE users DROP INDEX by_email
        INSERT INTO users VALUES (7, 'g', 'b@x', 1)
        ALTER TABLE orders ADD UNIQUE (code)
        !ALTER TABLE orders MODIFY code INT
        UPDATE orders SET code = '02' WHERE id = 10
        ALTER TABLE orders MODIFY code INT
        SELECT id FROM orders WHERE code = 2
        ALTER TABLE items ADD UNIQUE (note), ADD extra INT
        SELECT id FROM items WHERE note = 'z'
        ALTER TABLE items DROP PRIMARY KEY, ADD PRIMARY KEY (order_id, id)
        ALTER TABLE items DROP note
    """,
    "foreign_keys": """
        !ALTER TABLE orders ADD FOREIGN KEY (user_id) REFERENCES users (id)
        !ALTER TABLE orders ADD FOREIGN KEY (product_id) REFERENCES products (id)
        DELETE FROM orders WHERE id = 14
        ALTER TABLE orders ADD FOREIGN KEY (user_id) REFERENCES users (id) ON DELETE CASCADE
        ALTER TABLE orders ADD CONSTRAINT bought FOREIGN KEY (product_id) REFERENCES products (id), ADD n INT
        ALTER TABLE items ADD CONSTRAINT part FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE
        ALTER TABLE notes ADD CONSTRAINT about FOREIGN KEY (id) REFERENCES users (id)
        CREATE INDEX wider ON orders (product_id, code)
        !INSERT INTO orders (id, user_id) VALUES (20, 99)
        !INSERT INTO notes VALUES (99, 'x')
        !DELETE FROM users WHERE id = 1
        !DROP TABLE users
        !TRUNCATE orders
        !DROP INDEX wider ON orders
        !ALTER TABLE notes DROP FOREIGN KEY about, ADD UNIQUE (body)
        !DELETE FROM users WHERE id = 2
        ALTER TABLE notes DROP FOREIGN KEY about
        ALTER TABLE products RENAME COLUMN id TO sku
        !DELETE FROM products WHERE sku = 1
        ALTER TABLE orders DROP FOREIGN KEY bought
        DELETE FROM products WHERE sku = 1
        DELETE FROM users WHERE id = 1
        CREATE TABLE remarks (note INT, body INT, CONSTRAINT k FOREIGN KEY (note) REFERENCES notes (id))
        INSERT INTO remarks VALUES (1, 1), (1, 1)
        !ALTER TABLE remarks DROP FOREIGN KEY k, ADD UNIQUE (body)
        !INSERT INTO remarks VALUES (50, 2)
    """,
    "parents_that_come_later": """
        SET foreign_key_checks = 0
        CREATE TABLE kept (id INT, FOREIGN KEY (id) REFERENCES later (id))
        CREATE TABLE early (id INT PRIMARY KEY)
        RENAME TABLE early TO later
        ALTER TABLE orders ADD FOREIGN KEY (user_id) REFERENCES twin (id)
        CREATE TABLE twin (id INT PRIMARY KEY)
        SET foreign_key_checks = 1
        !INSERT INTO kept VALUES (1)
        !INSERT INTO orders (id, user_id) VALUES (20, 1)
    """,
    "drop_and_truncate": """
        TRUNCATE TABLE items
        INSERT INTO items VALUES (100, 12, 'again')
        TRUNCATE products
        TRUNCATE {db}.notes
        !TRUNCATE missing
        !DROP TABLE missing
        DROP TABLE IF EXISTS missing, {db}.users, products
        !SELECT * FROM users
        DROP TABLE orders
        SELECT * FROM items WHERE id = 100
    """,
    "rename": """
        CREATE TABLE twin LIKE users
        INSERT INTO twin (id) VALUES (42)
        RENAME TABLE users TO spare, twin TO users, spare TO twin
        SELECT * FROM users WHERE id = 42
        ALTER TABLE orders RENAME TO purchases
        INSERT INTO items VALUES (103, 12, 'w')
        SELECT * FROM purchases WHERE id = 11
        RENAME TABLE purchases TO orders
        RENAME TABLE products TO a, notes TO b
        RENAME TABLE a TO c, b TO a, c TO b
        !RENAME TABLE a TO b
        !RENAME TABLE missing TO c
        -RENAME TABLE a TO words
        -ALTER TABLE a ADD x INT, RENAME TO c
    """,
    "views": """
        CREATE VIEW spent (who, n) AS SELECT u.name, COUNT(*) FROM users u JOIN orders o ON o.user_id = u.id GROUP BY 1
        SELECT * FROM spent
        CREATE VIEW big AS SELECT who FROM {db}.spent WHERE n > 1
        SELECT * FROM big
        CREATE OR REPLACE VIEW spent (who, n) AS SELECT name, age FROM users
        SELECT * FROM big
        ALTER VIEW big AS SELECT id FROM items
        RENAME TABLE big TO small
        !SELECT * FROM big
        CREATE VIEW early AS SELECT * FROM notes WHERE id < 5 WITH CHECK OPTION
        INSERT INTO early VALUES (3, 'through')
        !INSERT INTO early VALUES (8, 'through')
        -DELETE FROM small
        !CREATE VIEW users AS SELECT 1
        !CREATE VIEW broken AS SELECT missing FROM users
        DROP VIEW spent
        DESCRIBE small
        DROP VIEW IF EXISTS spent
    """,
    "programs": """
        CREATE TRIGGER shout BEFORE INSERT ON users FOR EACH ROW BEGIN SET NEW.name = UPPER(NEW.name); END
        INSERT INTO users (id, name) VALUES (6, 'f'), (7, 'g')
        !CREATE TRIGGER shout BEFORE INSERT ON notes FOR EACH ROW SET NEW.body = ''
        DROP TRIGGER shout
        DROP TRIGGER IF EXISTS shout
        INSERT INTO users (id, name) VALUES (8, 'h')
        -CREATE TRIGGER moving BEFORE INSERT ON users FOR EACH ROW SET NEW.id = NEW.id + 1
        -CREATE TRIGGER copying AFTER INSERT ON notes FOR EACH ROW INSERT INTO products VALUES (NEW.id, '')
        CREATE FUNCTION doubled(n INT) RETURNS INT DETERMINISTIC RETURN n * 2
        SELECT id, doubled(age) FROM users
        CREATE PROCEDURE inside() SET @inner = 'set'
        CREATE PROCEDURE noting(n INT, OUT t INT) BEGIN CALL inside(); INSERT INTO notes VALUES (n, ''); SET t = 4; END
        CALL noting(9, @total)
        SELECT id, @total, @inner FROM users
        !CREATE PROCEDURE noting() SELECT 1
        -CREATE PROCEDURE peeking() SELECT * FROM users
        -CREATE PROCEDURE poking() UPDATE notes, {db}.products p SET p.name = ''
        DROP PROCEDURE noting
        DROP PROCEDURE inside
        DROP FUNCTION doubled
        !SELECT doubled(1)
    """,
    "temporary_tables": """
        CREATE TEMPORARY TABLE scratch (id INT PRIMARY KEY)
        INSERT INTO scratch VALUES (1), (2)
        SELECT name FROM users JOIN scratch USING (id)
        CREATE TEMPORARY TABLE picked AS SELECT u.id, name FROM users u JOIN scratch USING (id)
        CREATE TEMPORARY TABLE IF NOT EXISTS shaped LIKE orders
        CREATE TEMPORARY TABLE IF NOT EXISTS shaped LIKE orders
        !CREATE TEMPORARY TABLE clash (UNIQUE (name)) SELECT name FROM users
        !SELECT * FROM clash
        ALTER TABLE picked ADD n INT, RENAME TO chosen
        DESCRIBE chosen
        CREATE TABLE twin AS SELECT * FROM chosen
        CREATE TEMPORARY TABLE users (other INT)
        SELECT * FROM users
        DROP TABLE users
        TRUNCATE scratch
        DROP TEMPORARY TABLE scratch, chosen, shaped
        !DROP TEMPORARY TABLE users
    """,
    "reflection": """
        SHOW TABLES FROM {db} LIKE '%s'
        SHOW FULL TABLES IN `{db}` WHERE Tables_in_{db} <> ' FROM {db} '
        SHOW COLUMNS FROM orders FROM {db} LIKE '%id'
        SHOW FULL COLUMNS FROM {db}.users
        DESCRIBE users name
        EXPLAIN {db}.items
        !DESCRIBE missing
        !SHOW CREATE TABLE missing
        SHOW DATABASES LIKE '{db}%'
        SHOW TRIGGERS
        SELECT TABLE_NAME, TABLE_TYPE FROM information_schema.tables WHERE table_schema = DATABASE()
        SELECT TABLE_NAME, COLUMN_NAME, COLUMN_TYPE FROM information_schema.columns WHERE table_schema = '{db}'
        SELECT TABLE_NAME, INDEX_NAME FROM information_schema.statistics WHERE table_schema = '{db}'
        ANALYZE TABLE users, products
        CHECK TABLE notes, orders, missing
        !EXPLAIN SELECT missing FROM users
        -EXPLAIN ANALYZE SELECT * FROM users
    """,
}


@pytest.fixture
def shop(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["hash"]}, TABLES)
    reference, sharded = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    for sql in SETUP_SCRIPT.strip().splitlines():
        query(reference, sql)
        query(sharded, sql)
    return cluster, reference, sharded


def run_line(reference, sharded, line):
    marker, sql = (line[0], line[1:]) if line[0] in "!?-" else ("", line)
    if marker == "-":
        outcome = capture_outcome(sharded, sql)
        assert outcome.error, sql
        assert outcome.error[1] in (ER_NOT_SUPPORTED_YET, UNSAFE_FUNCTION_ERROR), outcome.message
        return
    if re.match(r"ALTER|CREATE (UNIQUE )?INDEX|DROP INDEX", sql):  # A server counts the rows that it copies.
        expected, outcome = capture_outcome(reference, sql), capture_outcome(sharded, sql)
        assert outcome.error == expected.error, f"{sql}\n{expected.message}\n{outcome.message}"
    else:
        outcome = assert_same(reference, sharded, sql)
    assert marker == "?" or bool(outcome.error) == (marker == "!"), f"{sql}\n{outcome.message}"


def read_definition(connection, name):
    return re.sub(r" AUTO_INCREMENT=\d+| DEFINER=\S+", "", query(connection, f"SHOW CREATE TABLE {name}")[0][1])


@pytest.mark.parametrize("case", CASES)
def test_ddl_has_the_effect_that_it_has_on_one_server(shop, case):
    cluster, reference, sharded = shop
    for line in CASES[case].format(db=cluster.name).strip().splitlines():
        run_line(reference, sharded, line.strip())
    for name, _ in assert_same(reference, sharded, "SHOW FULL TABLES").rows:
        quoted = "`" + name.replace("`", "``") + "`"
        assert sorted(read_definition(sharded, quoted).replace(",\n", "\n").splitlines()) == sorted(
            read_definition(reference, quoted).replace(",\n", "\n").splitlines()
        )
        assert not assert_same(reference, sharded, f"SELECT * FROM {quoted}").error
    assert_libraries_consistent(cluster)


def test_explain_gives_a_servers_plan_and_runs_nothing(shop):
    _, _, sharded = shop
    query(sharded, "CREATE VIEW adults AS SELECT * FROM users WHERE age > 17")
    for sql in ("SELECT * FROM adults", "DELETE FROM users", "SELECT * FROM users JOIN notes USING (id)"):
        assert "select_type" in capture_outcome(sharded, f"EXPLAIN FORMAT=TRADITIONAL {sql}").columns
    assert query(sharded, "SELECT COUNT(*) FROM users") == [(5,)]


def test_a_lock_wait_timeout_leaves_the_table_as_it_was(shop):
    cluster, _, sharded = shop
    reader = cluster.connect()
    for _ in range(2):  # The second time, the read is trusted and passes no guard.
        reader.rollback()
        query(reader, "SELECT * FROM users WHERE id = 2")
    query(sharded, "SET lock_wait_timeout = 1")
    assert capture_outcome(sharded, "CREATE INDEX k ON users (age)").error[1] == 1205
    reader.rollback()
    assert "KEY `k`" not in read_definition(sharded, "users")
    assert_libraries_consistent(cluster)
