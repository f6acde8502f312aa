"""A small database with the features that are hard to copy."""

import random

from tests.support import query

TABLE_OPTIONS = "DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci"
TABLES = {
    "Campus": "Id INT PRIMARY KEY AUTO_INCREMENT, Name VARCHAR(40) CHARACTER SET latin1, HeadId INT",
    "Staff": """Id INT PRIMARY KEY, BossId INT, CampusId INT,
        FOREIGN KEY (BossId) REFERENCES Staff (Id), FOREIGN KEY (CampusId) REFERENCES Campus (Id)""",
    "Student": """Id INT PRIMARY KEY AUTO_INCREMENT, Email VARCHAR(60) UNIQUE, CampusId INT NOT NULL, MentorId INT,
        BestEssayId BIGINT, Joined TIMESTAMP(3) NULL, KEY (Joined),
        FOREIGN KEY (CampusId) REFERENCES Campus (Id), FOREIGN KEY (MentorId) REFERENCES Student (Id)""",
    "Essay": """Id BIGINT PRIMARY KEY AUTO_INCREMENT, StudentId INT NOT NULL, Title VARCHAR(80), Scan BLOB,
        Score FLOAT, Fee DECIMAL(20,6), Flags BIT(5), State ENUM('draft','2','1'), Extra JSON,
        Letters INT AS (CHAR_LENGTH(Title)) VIRTUAL,
        FOREIGN KEY (StudentId) REFERENCES Student (Id) ON DELETE CASCADE""",
    "Comment": """Id INT PRIMARY KEY AUTO_INCREMENT, EssayId BIGINT NOT NULL, Body TEXT, Edits INT NOT NULL DEFAULT 0,
        FOREIGN KEY (EssayId) REFERENCES Essay (Id) ON DELETE CASCADE""",
    "Attachment": "CommentId INT NOT NULL, `odd``name` VARCHAR(9), FOREIGN KEY (CommentId) REFERENCES Comment (Id)",
    "Setting": "Id INT PRIMARY KEY AUTO_INCREMENT, Value VARCHAR(9)",
}
POST_LOAD_STATEMENTS = (
    "ALTER TABLE Campus ADD FOREIGN KEY (HeadId) REFERENCES Staff (Id)",
    "ALTER TABLE Student ADD FOREIGN KEY (BestEssayId) REFERENCES Essay (Id) ON DELETE SET NULL",
    "UPDATE Campus SET HeadId = Id",
    "UPDATE Student SET BestEssayId = Id + 1, MentorId = 41 - Id WHERE Id % 3 = 0",
    "DELETE FROM Setting WHERE Id = 3",
    "DELETE FROM Comment WHERE Id > 195",
    "CREATE FUNCTION Twice(n INT) RETURNS INT DETERMINISTIC BEGIN RETURN n * 2; END",
    "CREATE PROCEDURE CountSettings() BEGIN SELECT COUNT(*) FROM Setting; END",
    "CREATE VIEW Work AS SELECT s.Id, Email, Title FROM Student s JOIN Essay e ON e.StudentId = s.Id",
    "CREATE VIEW Busy AS SELECT Id, Twice(COUNT(*)) AS n, 'é' AS mark FROM Work GROUP BY Id",
    "CREATE TRIGGER Second BEFORE INSERT ON Comment FOR EACH ROW BEGIN SET NEW.Edits = NEW.Edits + 1; END",
    "CREATE TRIGGER First BEFORE INSERT ON Comment FOR EACH ROW SET NEW.Edits = NEW.Edits * 10",
)
LAYOUTS = {
    "Student": {"rule": "main", "key": "Id"},
    "Essay": {"parent": "Student", "key": "StudentId"},
    "Comment": {"parent": "Essay", "key": "EssayId"},
    "Attachment": {"parent": "Comment", "key": "CommentId"},
    "Campus": "broadcast",
    "Staff": "broadcast",
    "Setting": "single",
}
CHECK_QUERIES = (
    *(f"SELECT * FROM {name}" for name in (*TABLES, "Work", "Busy", "Western")),
    "SELECT Id, Score + 0e0, UNIX_TIMESTAMP((SELECT Joined FROM Student s WHERE s.Id = StudentId)) FROM Essay",
    """SELECT s.Email, c.Body, a.`odd``name`, p.Name FROM Student s
        JOIN Essay e ON e.StudentId = s.Id JOIN Comment c ON c.EssayId = e.Id
        JOIN Attachment a ON a.CommentId = c.Id JOIN Campus p ON p.Id = s.CampusId""",
    "SELECT * FROM Student WHERE Email = 'PUPIL7@example.com'",
    "SELECT * FROM Comment WHERE Id IN (1, 77, 150)",
    "CALL CountSettings()",
)
_TEXTS = ("it's", 'a "b" \\ c', "one\r\ntwo;\n-- three", "nul\0\x1a", "日本語 🎓", "", None, "/*!1 */ %s")


def _generate_rows():
    rng = random.Random(9)
    campus = [(1, "Göteborg", None), (2, "Nîmes", None)]
    staff = [(1, None, 1), (2, 1, 2), (3, 2, 1)]
    student = [
        (n, f"Pupil{n}@example.com" if n % 9 else None, n % 2 + 1, None, None, f"2020-03-{n % 28 + 1} 01:02:03.456")
        for n in range(1, 41)
    ]
    essay = [
        (n, rng.randint(1, 40), _TEXTS[n % 8], bytes(range(n * 2, n * 2 + 16)), 0.5 * n, "1.000001", n % 32, n % 3 + 1)
        for n in range(1, 121)
    ]
    essay = [(*row, '{"a": [1.5, "x\\n"]}' if row[0] % 2 else None) for row in essay]
    comment = [(n, rng.randint(1, 120), _TEXTS[n % 8], 0) for n in range(1, 201)]
    attachment = [(rng.randint(1, 60), "same") for _ in range(100)]
    return dict(
        zip(TABLES, (campus, staff, student, essay, comment, attachment, [(1, "a"), (2, "b"), (3, "c")]), strict=True)
    )


def create_database(server, database):
    server.run(f"CREATE DATABASE `{database}` COLLATE utf8mb4_general_ci")
    with server.connect(database, collation="utf8mb4_general_ci") as connection:
        for name, rows in _generate_rows().items():
            query(connection, f"CREATE TABLE {name} ({TABLES[name]}) {TABLE_OPTIONS}")
            row = f"({', '.join(['%s'] * len(rows[0]))}{', DEFAULT' if name == 'Essay' else ''})"
            query(connection, f"INSERT INTO {name} VALUES {','.join([row] * len(rows))}", sum(rows, ()))
        for sql in POST_LOAD_STATEMENTS:
            query(connection, sql)
    with server.connect(database, charset="latin1") as connection:
        query(connection, "CREATE VIEW Western AS SELECT Name FROM Campus WHERE Name = 'Göteborg'")


def fetch_results(connection):
    return {sql: sorted(query(connection, sql), key=repr) for sql in CHECK_QUERIES}


def assert_counters_and_triggers(connection):
    """Assert that AUTO_INCREMENT counters exceed the ids of deleted rows, and that triggers fire in order."""
    query(connection, "BEGIN")
    query(connection, "INSERT INTO Comment (EssayId, Edits) VALUES (5, 2)")
    ((comment_id, edits),) = query(connection, "SELECT Id, Edits FROM Comment WHERE Id = LAST_INSERT_ID()")
    assert comment_id > 200
    assert edits == 30
    query(connection, "INSERT INTO Setting () VALUES ()")
    assert query(connection, "SELECT LAST_INSERT_ID()")[0][0] > 3
    query(connection, "ROLLBACK")
