"""Parses a datanode's URL into an Address.

No error message quotes any part of the URL, since a mistyped password can be anywhere in it.
"""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from shardsql.config.document import format_suggestion
from shardsql.metadata.schema import Address

_URL = re.compile(r"(?:mysql|mariadb)://(?:(?P<login>[^/?#]*)@)?(?P<server>[^/?#]*)(?P<path>[^?]*)\??(?P<query>.*)")
_SERVER = re.compile(r"(?:\[(?P<ipv6>[0-9A-Za-z:.%]+)\]|(?P<host>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?")
_PATH_OPTIONS = ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key")
_SSL_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_ESCAPING_HINT = "if the password has any of / ? # %, percent-encode it or pass it as ${VARIABLE}"


class UrlError(ValueError):
    """A URL is invalid."""


def parse_url(url: str, directory: Path) -> Address:
    """Parse `url` into an Address, resolving relative paths in its options against `directory`."""
    parts = _URL.fullmatch(url.strip())
    if not parts:
        raise UrlError("expected mysql://user:password@host:port, or `embedded`")
    server = _SERVER.fullmatch(parts["server"])
    if not server or not 0 < int(server["port"] or Address().port) < 65536:
        raise UrlError(f"the URL's host or port is invalid; {_ESCAPING_HINT}")
    if parts["path"] not in ("", "/"):
        raise UrlError(f"the URL must not name a database, as shardsql makes its own; {_ESCAPING_HINT}")
    options, host, default = _parse_options(parts["query"], directory), server["ipv6"] or server["host"], Address()
    if not host and "unix_socket" not in options:
        raise UrlError("the URL needs a host, or the option unix_socket")
    user, _, password = (parts["login"] or "").partition(":")
    return Address(
        host=host or default.host,
        port=int(server["port"] or default.port),
        user=_percent_decode(user) or default.user,
        password=_percent_decode(password),
        unix_socket=options.get("unix_socket"),
        ssl_mode=options.get("ssl_mode", default.ssl_mode),
        ssl_ca=options.get("ssl_ca"),
        ssl_cert=options.get("ssl_cert"),
        ssl_key=options.get("ssl_key"),
    )


def _parse_options(query: str, directory: Path) -> dict[str, Any]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name not in (*_PATH_OPTIONS, "ssl_mode"):
            raise UrlError(f"unknown URL option; {format_suggestion(name, (*_PATH_OPTIONS, 'ssl_mode'))}")
        if name in options:
            raise UrlError(f"the URL option {name} is given twice")
        if not value:
            raise UrlError(f"the URL option {name} has no value")
        value = _percent_decode(value)
        options[name] = str(directory / value) if name in _PATH_OPTIONS else value.lower()
    if "ssl_ca" in options:
        options.setdefault("ssl_mode", "verify_identity")
    if "ssl_mode" in options and options["ssl_mode"] not in _SSL_MODES:
        raise UrlError(f"unknown ssl_mode; {format_suggestion(options['ssl_mode'], _SSL_MODES)}")
    if "ssl_key" in options and "ssl_cert" not in options:
        raise UrlError("the URL option ssl_key needs ssl_cert")
    return options


def _percent_decode(text: str) -> str:
    return unquote(text, errors="surrogateescape")
