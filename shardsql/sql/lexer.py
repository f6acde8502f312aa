"""The lexer: decodes literals, and splits a statement into its fingerprint and its literals without parsing it.

Statements that differ only in their literals, in the length of an IN list or in their VALUES rows share a fingerprint,
and so a plan. These regular expressions must match quotes and comments exactly as the server does.
"""

import functools
import re
from collections.abc import Sequence
from decimal import Decimal

_ESCAPES = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": "\\%", "_": "\\_"}
IDENT_CHAR = r"[^\x00-#%-/:-@\[-^`{-\x7f]"
"""Matches a letter, a digit, _, $ or any non-ASCII character. Written as a range up to U+FFFF it is slow to compile."""
_NUMBER = rf"(?>0x[0-9a-fA-F]+|[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)(?!{IDENT_CHAR})"
COMMENT = r"/\*.*?\*/|\#[^\n]*|--(?=[\x00-\x20]|\Z)[^\n]*"
_RESIDUAL_DATA = rf"""({COMMENT}|/\*.*)|(['"].*|(?<![\w`"$])(?:\.[0-9]\w*|0b[01]+\b))"""
"""Matches user data left in a fingerprint: a comment (group 1), or an unclosed string, .5 or 0b101 (group 2)."""
_EXECUTABLE_COMMENT = re.compile(r"/\*M?!")
_DECIMAL = re.compile(r"-?[0-9]{1,30}\.[0-9]{0,30}")
_HEX = re.compile(r"(?:_binary\s*)?(?:[xX]'((?:[0-9a-fA-F]{2})*)'|0x((?:[0-9a-fA-F]{2})+))")


class Opaque:
    """Marker for an expression whose value the router does not decode."""


OPAQUE = Opaque()
LiteralRows = Sequence[Sequence[str]]


class Lexer:
    """The lexical rules of one sql_mode."""

    def __init__(self, backslash_escapes: bool, ansi_quotes: bool, pipes_as_concat: bool) -> None:
        self.backslash_escapes, self.ansi_quotes, self.pipes_as_concat = backslash_escapes, ansi_quotes, pipes_as_concat
        quoted = r"{0}(?:[^{0}\\]++|\\.|{0}{0})*+{0}" if backslash_escapes else "{0}(?:[^{0}]++|{0}{0})*+{0}"
        string = "|".join(quoted.format(quote_char) for quote_char in ("'" if ansi_quotes else "'\""))
        name = r'`[^`]*+`|"[^"]*+"' if ansi_quotes else r"`[^`]*+`"
        value = rf"(?:-?{_NUMBER}|(?:_binary\s*+)?[xX]?(?:{string})|(?i:NULL))"
        member = rf"(?:{value}|\(\s*+{value}(?:\s*+,\s*+{value})*+\s*+\))"
        in_list = rf"\((?:(?<=\b[iI][nN]\()|(?<=\b[iI][nN] \())\s*+{member}(?:\s*+,\s*+{member})*+\s*+\)"
        row_value = rf"(?>{value}|(?i:DEFAULT|TRUE|FALSE|NOW\(\)|CURRENT_TIMESTAMP))"
        compile_ = functools.partial(re.compile, flags=re.DOTALL)
        self._find_segments = compile_(
            rf"""((?>[^'"`0-9/\#(-]++|{name}|{COMMENT}|.)*?)"""
            rf"({string}|(?<!{IDENT_CHAR})(?<![@.]){_NUMBER}|{in_list}|\Z)"
        ).findall
        self._match_string = compile_(string).fullmatch
        self.string_pattern, self._quoted_name = string, name
        self._quote_or_comment: re.Pattern[str] = compile_(rf"{string}|{name}|({COMMENT})")
        self.split_list = compile_(member).findall
        """Returns the items of a list, given the text between its parentheses."""
        self._match_insert_prefix = compile_(
            rf"\s*+(?i:INSERT|REPLACE)\b(?>(?i:INTO)\s++{IDENT_CHAR}++|(?!(?i:SELECT|SET)\b){IDENT_CHAR}++|{name}|[\s,.()])*?"
            r"(?i:VALUES?)\s*+(?=\()"
        ).match
        self._match_row = compile_(rf"\(\s*+({row_value}(?:\s*+,\s*+{row_value})*+)\s*+\)\s*+(,\s*+)?").match
        self._find_row_values = compile_(row_value).findall

    def split_literals(self, sql: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the text before each literal of `sql`, and the literals.

        Both tuples end with one or two empty strings.
        """
        texts, literals = zip(*self._find_segments(sql), strict=True)
        return texts, literals

    def extract_rows(self, sql: str) -> tuple[str, LiteralRows | None]:
        """Return `sql` without its VALUES rows, and those rows; or `sql` and None unless all the values are literals.

        INSERT INTO t VALUES (1, 'a'), (2, 'b') -> INSERT INTO t VALUES ()
        """
        prefix = self._match_insert_prefix(sql)
        if prefix is None:
            return sql, None
        rows, offset = [], prefix.end()
        while row := self._match_row(sql, offset):
            rows.append(self._find_row_values(row[1]))
            offset = row.end()
            if not row[2]:
                return f"{prefix[0]}() {sql[offset:]}", rows
        return sql, None

    def redact_statement(self, sql: str) -> str:
        """Return `sql` without its literals and comments, which may be user data.

        `SELECT * FROM t WHERE a = 'x' AND b IN (1, 2) -- note` becomes `SELECT * FROM t WHERE a = ? AND b IN ?`.
        """
        texts, literals = self.split_literals(self.extract_rows(sql)[0])
        fingerprint = "".join(text + "?" * bool(literal) for text, literal in zip(texts, literals, strict=True))
        pattern = rf"(?s){self._quoted_name}|{_RESIDUAL_DATA}"
        redacted = re.sub(pattern, lambda match: " " if match[1] else "?" if match[2] else match[0], fingerprint)
        return " ".join(redacted.split())

    def unwrap_comments(self, sql: str, version: int, mariadb: bool) -> str:
        """Unwrap each /*! ... */ of `sql` that the server would execute.

        A trailing comment is dropped, because it often holds a trace id.
        """

        def replace_comment(match: re.Match[str]) -> str:
            executable = re.match(r"/\*(M?)!(\d{5,6})?(.*)\*/", match[1] or "", re.DOTALL)
            if executable is None:
                return "" if match[1] and not sql[match.end() : match.end() + 80].strip("; \n") else match[0]
            min_version = int(executable[2] or 0)
            is_other_flavor = (not executable[1] and 50700 <= min_version <= 99999) if mariadb else bool(executable[1])
            return " " if is_other_flavor or min_version > version else f" {executable[3]} "

        # Unwrapping can expose another executable comment, which the server would run although we skipped it.
        while (unwrapped := self._quote_or_comment.sub(replace_comment, sql)) != sql and _EXECUTABLE_COMMENT.search(
            unwrapped
        ):
            sql = unwrapped
        return unwrapped

    def mask_quoted(self, sql: str) -> str:
        """Return `sql` with its strings, quoted identifiers and comments masked. Offsets are preserved."""
        return self._quote_or_comment.sub(lambda match: (" " if match[1] else "?") * len(match[0]), sql)

    def decode_literal(self, text: str) -> int | str | bytes | Decimal | Opaque | None:
        """Return the Python value of the literal `text`, or OPAQUE if the router does not decode it."""
        if text[0] in "'\"":
            return self.unquote_string(text) if self._match_string(text) else OPAQUE
        if text.isascii() and text.removeprefix("-").isdigit() and len(text) < 60:
            return int(text)
        if text.upper() == "NULL":
            return None
        if hexadecimal := _HEX.fullmatch(text):
            return bytes.fromhex(hexadecimal[1] or hexadecimal[2] or "")
        return Decimal(text) if _DECIMAL.fullmatch(text) else OPAQUE

    def unquote_string(self, text: str) -> str:
        """Return the content of the string literal `text`, with its escapes decoded."""
        quote_char, content = text[0], text[1:-1]
        if not (self.backslash_escapes and "\\" in content):
            return content.replace(quote_char * 2, quote_char)
        return re.sub(
            rf"(?s)\\(.)|{quote_char}{quote_char}",
            lambda match: _ESCAPES.get(match[1], match[1]) if match[1] else quote_char,
            content,
        )


_get_cached_lexer = functools.cache(Lexer)


def get_lexer(sql_mode: str) -> Lexer:
    """Return the shared lexer for `sql_mode`."""
    modes = sql_mode.split(",")
    return _get_cached_lexer("NO_BACKSLASH_ESCAPES" not in modes, "ANSI_QUOTES" in modes, "PIPES_AS_CONCAT" in modes)
