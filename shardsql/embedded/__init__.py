"""Install, start and supervise embedded MySQL and MariaDB servers."""
