"""A proxy user can access only the logical database, although the datanodes' login has every privilege."""

import pytest

from tests.integration.proxy import raw
from tests.integration.proxy.raw import catch_error_code
from tests.support import capture_outcome, query

DATABASE_DENIED, PRIVILEGE_DENIED, NOT_SUPPORTED, SYNTAX_ERROR = 1044, 1227, 1235, 1064

DENIED_STATEMENTS = {
    DATABASE_DENIED: [
        "SELECT * FROM mysql.user",
        "SELECT * FROM {name}__meta.placement",
        "SELECT * FROM `{name}__model` . /**/ `accounts`",
        "SELECT * FROM performance_schema.threads",
        "SELECT * FROM neighbour.secrets",
        "SELECT neighbour.word FROM settings, neighbour.secrets AS neighbour",
        "SELECT 1 FROM settings s JOIN accounts a ON a.id = 1, (neighbour.secrets)",
        "SELECT 1 FROM {{ OJ neighbour.secrets LEFT JOIN settings ON 1 }}",
        "SELECT neighbour.reveal()",
        "SELECT (SELECT * FROM neighbour.secrets)",
        "SELECT * FROM /*!50000 neighbour.*/secrets",
        "SELECT 1 -- \r'\nFROM neighbour.secrets -- '",
        "SELECT * /*! /*! FROM neighbour.secrets */ */",
        "INSERT INTO neighbour.secrets VALUES ('x')",
        "INSERT INTO settings VALUES ('a', 1) ON DUPLICATE KEY UPDATE value = (SELECT 1 FROM neighbour.secrets)",
        "UPDATE settings, neighbour.secrets SET word = ''",
        "DELETE neighbour.secrets FROM settings JOIN neighbour.secrets",
        "SET @a = (SELECT word FROM neighbour.secrets)",
        "SET NAMES utf8mb4, character_set_results = (SELECT word FROM neighbour.secrets)",
        "DO (SELECT word FROM neighbour.secrets)",
        "CALL neighbour.run()",
        "KILL (SELECT word FROM neighbour.secrets)",
        "DESCRIBE neighbour.secrets",
        "EXPLAIN SELECT * FROM neighbour.secrets",
        "ANALYZE TABLE settings, neighbour.secrets",
        "TRUNCATE neighbour.secrets",
        "CREATE TABLE t LIKE neighbour.secrets",
        "CREATE TEMPORARY TABLE t SELECT * FROM neighbour.secrets",
        "CREATE TABLE t (a CHAR(9), FOREIGN KEY (a) REFERENCES neighbour.secrets (word))",
        "RENAME TABLE neighbour.secrets TO t",
        "CREATE VIEW v AS SELECT * FROM neighbour.secrets",
        "CREATE FUNCTION f() RETURNS TEXT READS SQL DATA RETURN (SELECT word FROM neighbour.secrets)",
        "CREATE PROCEDURE p() BEGIN DO 1; DELETE FROM not_made_yet.t; END",
        "CREATE TRIGGER t BEFORE INSERT ON settings FOR EACH ROW DELETE FROM old.t",
        "SHOW TABLES FROM neighbour",
        "SHOW FULL COLUMNS IN secrets IN `neighbour`",
        "SHOW COLUMNS FROM {name}.where FROM neighbour",
        "SHOW TABLE STATUS FROM {name}__meta",
        "SHOW CREATE TABLE neighbour.secrets",
        "SHOW CREATE DATABASE neighbour",
        "SHOW TABLES WHERE EXISTS (SELECT 1 FROM neighbour.secrets)",
    ],
    PRIVILEGE_DENIED: [
        "SELECT LOAD_FILE('{file}')",
        "SELECT `load_fíle` /**/ ('{file}')",
        "SELECT 1 INTO OUTFILE '{file}'",
        "SELECT name FROM settings INTO /*! DUMPFILE */ '{file}'",
        "CREATE PROCEDURE p() SELECT 1 INTO {name}.OUTFILE '{file}'",
        "SELECT @@datadir",
        "SELECT @@GLOBAL.`secure_file_priv`",
        "SELECT * FROM information_schema.processlist",
        "SELECT * FROM INFORMATION_SCHEMA.`user_privileges`",
        "SELECT /*+ RESOURCE_GROUP(SYS_default) */ 1",
        "SET GLOBAL sql_mode = ''",
        "SET @a = 1, @@global.wait_timeout = 28800",
        "SET sql_log_bin = 0",
        "SET PASSWORD = ''",
        "SET default_storage_engine = CSV",
        "SHOW PLUGINS",
        "SHOW ENGINE INNODB STATUS",
        "SHOW OPEN TABLES",
        "SHOW CREATE USER root",
        "SHOW GRANTS FOR root",
        "EXPLAIN FOR CONNECTION 1",
        "GRANT SELECT ON *.* TO nobody",
        "CREATE USER nobody",
        "CREATE EVENT e ON SCHEDULE EVERY 1 DAY DO DO 1",
        "CREATE FUNCTION f RETURNS INTEGER SONAME 'absent.so'",
        "CREATE TABLE t (a INT) DATA DIRECTORY = '{file}'",
        "CREATE TABLE t (a INT) PARTITION BY KEY (a) (PARTITION p DATA DIRECTORY '{file}')",
        "CREATE TABLE t (a INT NOT NULL) ENGINE 'C\\SV'",
        "ALTER TABLE settings ENGINE = FEDERATED",
        "ALTER TABLE settings TABLESPACE mysql",
        "CREATE PROCEDURE p() SET GLOBAL sql_mode = ''",
        "CREATE PROCEDURE p() BEGIN BEGIN DECLARE sql_log_bin INT; END; SET @a = 1, sql_log_bin = 0; END",
        "CREATE PROCEDURE p() SET NAMES gbk",
        "CREATE PROCEDURE p() SHOW DATABASES",
        "CREATE PROCEDURE p() IF REPLACE('a', 'b', 'c') THEN FLUSH LOGS; END IF",
        "CREATE PROCEDURE p() DROP DATABASE neighbour",
        "CREATE PROCEDURE p() BEGIN PREPARE s FROM @text; END",
        "CREATE TRIGGER t BEFORE INSERT ON settings FOR EACH ROW SET NEW.name = LOAD_FILE('{file}')",
    ],
    NOT_SUPPORTED: [
        "SELECT * FROM information_schema.tables AS _physical",
        "CREATE VIEW v AS SELECT table_schema FROM information_schema.tables",
        "CREATE PROCEDURE p() SELECT * FROM information_schema.schemata",
        "LOAD DATA INFILE '{file}' INTO TABLE settings",
        "PREPARE s FROM 'SELECT * FROM neighbour.secrets'",
        "DROP DATABASE neighbour",
        "FLUSH LOGS",
        "SHOW VARIABLES WHERE @a := Value",
        "SHOW DATABASES WHERE `Database` = 0",
    ],
    SYNTAX_ERROR: [
        "CREATE TABLE t LIKE {name}.neighbour.secrets",
        "SHOW TABLES FROM {name}.neighbour",
        "SHOW COLUMNS FROM neighbour FROM {name} .secrets",
        "SELECT 1e0FROM(neighbour.secrets)",
        "SELECT @ FROM settings s, neighbour.secrets",
        "SELECT \\NFROM(neighbour.secrets)",
        "SELECT 1 --\x7f '\nFROM neighbour.secrets -- '",
        "SELECT 1 FROM `a b` a\xa0GROUP\xa0BY\xa0x, neighbour.secrets",
        "SET @a = 1 {{# #}}, sql_log_off = 1",
        "SELECT * /*! FROM neighbour.secrets",
    ],
    1049: ["USE mysql", "USE {name}__meta"],
}
ALLOWED_STATEMENTS = [
    "SELECT neighbour.id, 1.5, .5, 1e3, 'mysql.user' FROM accounts AS neighbour /* mysql.user */",
    "SELECT {name}.accounts.id, accounts.*, EXTRACT(YEAR FROM k.day) FROM {name}.accounts JOIN kinds k USING (id)",
    "SET @a.b = (SELECT MAX(a.id) FROM accounts a), SESSION time_zone = '+01:00', @@sql_mode = DEFAULT",
    "SELECT @@session.auto_increment_increment, @@version_comment, @@GLOBAL.sql_mode, @@lower_case_table_names",
    "EXPLAIN SELECT a.name FROM accounts a WHERE a.id = 1",
    "CREATE TABLE cars (engine INT, directory TEXT, reset INT, KEY (engine)) ENGINE = InnoDB",
    "ALTER TABLE cars CHANGE engine tablespace INT, ADD engine TEXT",
    "CREATE VIEW named AS SELECT s.name FROM settings s WHERE s.value > 0 WITH CHECK OPTION",
    "CREATE TRIGGER up BEFORE UPDATE ON settings FOR EACH ROW IF OLD.value THEN SET NEW.value = OLD.value + 1; END IF",
    (
        "CREATE FUNCTION most() RETURNS INT READS SQL DATA BEGIN DECLARE n INT; SET n = 0;"
        " SELECT MAX(s.value) INTO n FROM settings s; RETURN n; END"
    ),
    "SELECT {name}.most()",
    "SHOW COLUMNS FROM accounts FROM {name}",
    "SHOW VARIABLES WHERE Variable_name = 'sql_mode' OR (`Variable_name` IN ('time_zone', 'version'))",
    "SELECT 'a'`b`, x'61', @é, 1 AS é -- note\r\n",
    "DROP FUNCTION most",
    "DROP FUNCTION IF EXISTS most",
    "DROP TRIGGER up",
    "DROP VIEW named",
    "DROP TABLE cars",
]
SCHEMA_TABLES = (
    "schemata", "tables", "columns", "statistics", "key_column_usage", "table_constraints", "referential_constraints",
    "check_constraints", "partitions", "views", "triggers", "routines", "parameters", "events", "files",
)  # fmt: skip
METADATA_STATEMENTS = [
    "SHOW DATABASES",
    "SHOW TABLES",
    "SHOW TABLE STATUS",
    "SHOW VARIABLES",
    "SHOW GLOBAL STATUS",
    "SHOW FUNCTION STATUS",
    "SHOW PROCESSLIST",
    "SHOW GRANTS",
    "EXPLAIN FORMAT = JSON SELECT * FROM accounts WHERE id > 1 AND name = 'n'",
    "SHOW WARNINGS",
    "CHECK TABLE accounts",
    "SELECT (SELECT GROUP_CONCAT(schema_name) FROM information_schema.schemata) FROM accounts WHERE id = 1",
    "SELECT 1 UNION SELECT table_schema FROM information_schema.tables",
    "SELECT 1 ORDER BY (SELECT 1 FROM information_schema.tables t WHERE t.table_name = 'secrets')",
    *(
        f"SELECT * FROM information_schema.{table}"
        for table in [
            "schemata",
            "tables",
            "columns",
            "statistics",
            "key_column_usage",
            "table_constraints",
            "referential_constraints",
            "check_constraints",
            "partitions",
            "views",
            "triggers",
            "routines",
            "parameters",
            "events",
            "files",
        ]
    ),
]


@pytest.fixture(scope="module", autouse=True)
def _neighbour(datanodes):
    """Create another application's database on the same servers."""
    for server in datanodes:
        server.run("CREATE DATABASE neighbour")
        server.run("CREATE TABLE neighbour.secrets (word CHAR(9) PRIMARY KEY) SELECT 'hidden' AS word")
        server.run("CREATE FUNCTION neighbour.reveal(a INT) RETURNS INT DETERMINISTIC RETURN 1")
    yield
    for server in datanodes:
        server.run("DROP DATABASE neighbour")


@pytest.mark.parametrize(("code", "sql"), [(code, sql) for code, some in DENIED_STATEMENTS.items() for sql in some])
def test_statement_is_denied(cluster, through, tmp_path, code, sql):
    sql = sql.format(name=cluster.name, file=tmp_path / "file")
    assert [catch_error_code(query, through, sql) for _ in range(2)] == [code, code]


def test_statements_are_allowed(cluster, through):
    for sql in ALLOWED_STATEMENTS:
        assert capture_outcome(through, sql.format(name=cluster.name)).message == "", sql


@pytest.mark.parametrize("sql", METADATA_STATEMENTS)
def test_metadata_reveals_no_other_database(cluster, through, sql):
    query(through, "EXPLAIN SELECT name FROM accounts WHERE id > 1")
    columns, rows = raw.fetch_result(through, 3, sql)
    output = repr((rows, [column.get_all_data() for column in columns]))
    assert columns
    for secret in (f"{cluster.name}__", "neighbour", "secrets", "shardsql-test-"):
        assert secret not in output


def test_quotes_are_read_under_the_sessions_mode(through):
    backslash, quoted = "SELECT '\\' FROM neighbour.secrets -- '", 'SELECT word FROM "neighbour".secrets'
    assert query(through, backslash) == [("' FROM neighbour.secrets -- ",)]
    query(through, "SET sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI_QUOTES'")
    assert catch_error_code(query, through, backslash) == catch_error_code(query, through, quoted) == DATABASE_DENIED


def test_commands_are_authorized_like_statements(proxy, through):
    assert (
        catch_error_code(raw.prepare_statement, through, "SELECT * FROM neighbour.secrets WHERE word = ?")
        == DATABASE_DENIED
    )
    assert (
        catch_error_code(through.select_db, "neighbour")
        == catch_error_code(proxy.connect, database="neighbour")
        == 1049
    )
    assert catch_error_code(raw.send_command, through, 4, b"neighbour`.`secrets\0") in (1146, 1103)
    assert catch_error_code(raw.send_command, through, 8) == 1047
