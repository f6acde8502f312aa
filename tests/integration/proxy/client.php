<?php
// Prints, as JSON, what PDO and mysqli make of a server.
[, $port, $database, $user, $password, $prepares] = $argv;
$pdo = new PDO("mysql:host=127.0.0.1;port=$port;dbname=$database;charset=utf8mb4", $user, $password, [
    PDO::ATTR_EMULATE_PREPARES => $prepares == "emulated",
]);

function run($sql, ...$values) {
    global $pdo;
    $statement = $pdo->prepare($sql);
    foreach ($values as $at => $value) {
        $statement->bindValue($at + 1, $value, is_int($value) ? PDO::PARAM_INT : PDO::PARAM_STR);
    }
    $statement->execute();
    return $statement;
}

function rows($sql, ...$values) {
    return base64_encode(serialize(run($sql, ...$values)->fetchAll(PDO::FETCH_ASSOC)));
}

$said["one"] = rows("SELECT * FROM kinds WHERE id = ?", "1");
$said["all"] = rows("SELECT * FROM kinds WHERE id > ? ORDER BY id LIMIT ?, ?", 0, 1, 4);
$said["shown"] = rows("SHOW COLUMNS FROM accounts");

$pdo->beginTransaction();
$said["changed"] = run("UPDATE accounts SET balance = balance + ? WHERE id < ?", 5, 12)->rowCount();
run("INSERT INTO accounts (name) VALUES (?)", "O'Neil \\ é");
$said["new"] = run("SELECT name FROM accounts WHERE id = ?", $pdo->lastInsertId())->fetchColumn();
run("INSERT INTO notes (id, raw) VALUES (?, ?)", 30, "\xff\0'\\");
$said["bytes"] = rows("SELECT raw FROM notes WHERE id = 30");
try {
    run("INSERT INTO accounts (id) VALUES (?)", 1);
} catch (PDOException $error) {
    $said["duplicate"] = array_slice($error->errorInfo, 0, 2);
}
$said["open"] = $pdo->inTransaction();
$pdo->rollBack();

$mysqli = new mysqli("127.0.0.1", $user, $password, $database, (int) $port);
$mysqli->query("SET @kept = 1");
$mysqli->change_user($user, $password, $database);
$said["changed user"] = $mysqli->query("SELECT @kept, SUM(balance) FROM accounts")->fetch_row();

echo json_encode($said);
