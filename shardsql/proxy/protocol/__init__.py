"""The server side of the MySQL client/server protocol."""
