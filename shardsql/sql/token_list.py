"""Random access to the tokens of a statement, for authorizing and rewriting it.

Authorization must see the statement that the server runs, so text that servers read in different ways is rejected.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlglot.tokenizer_core import TokenType

from shardsql.errors import ProgrammingError, build_unsupported_error
from shardsql.sql import ast as s
from shardsql.sql.expression_parser import MAX_NESTING, NestingDepthError
from shardsql.sql.lexer import IDENT_CHAR, Lexer
from shardsql.sql.statement_parser import StatementParser
from shardsql.sql.token_stream import ParseError, TokenStream, build_syntax_error
from shardsql.sql.tokenizer import END_TOKEN, Token, tokenize_sql

_INVALID_TOKEN_TYPES = frozenset({TokenType.UNKNOWN, TokenType.BACKSLASH, TokenType.L_BRACKET, TokenType.R_BRACKET})
_AMBIGUOUS_CHARACTER = re.compile(r"[\s.\ud800-\udfff\U00010000-\U0010ffff]")
"""Matches a character that may end a non-ASCII name, depending on the server and the character set."""
_IDENT_CHAR = re.compile(IDENT_CHAR)
_NUMERIC_PREFIX = re.compile(r"@?[0-9]+(?:[eE][0-9]*)?")
Edit = tuple[int, int, str]
"""A start offset, an end offset and the text that replaces that span."""


class ParseResult(NamedTuple):
    """The column references and unnamed select items of a query or write, as token indexes."""

    columns: set[int]
    unnamed_items: list[tuple[int, int]]
    """The first and last token of each selected expression that has no alias."""


class TokenList:
    """The tokens of one statement, without trailing semicolons."""

    def __init__(self, sql: str, lexer: Lexer) -> None:
        self.sql, self.lexer = sql, lexer
        self._tokens = tokenize_sql(sql, lexer)
        for index, token in enumerate(self._tokens):
            if self._is_ambiguous(token):
                raise self.build_syntax_error(index)

    def _is_ambiguous(self, token: Token) -> bool:
        """Return whether some server could find other token boundaries than those of `token`."""
        token_type, text, end = token.token_type, token.text, token.end
        if token_type == TokenType.NUMBER:  # As in 1e0FROM.
            return _IDENT_CHAR.match(self.sql, end) is not None
        if text in ("@", "{") and token.keyword == text:
            following_char = self.sql[end : end + 1]
            return following_char == "#" if text == "{" else following_char not in ("'", '"', "`", "?")
        if token_type in (TokenType.VAR, TokenType.PARAMETER):
            return ("$" in text or not text.isascii()) and _is_ambiguous_name(text)
        return token_type in _INVALID_TOKEN_TYPES

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens)

    def __getitem__(self, index: int) -> Token:
        """Return the token at `index`, or an empty token if `index` is out of range."""
        return self._tokens[index] if 0 <= index < len(self._tokens) else END_TOKEN

    def join_keywords(self, index: int = 0, count: int = 24) -> str:
        """Return the keywords of `count` tokens from `index`, each followed by a space."""
        return "".join(f"{token.keyword} " for token in self._tokens[index : index + count])

    def get_text(self, first: int, last: int) -> str:
        """Return the source text from token `first` to token `last`, inclusive."""
        return self.sql[self[first].start : self[last].end]

    def get_value(self, index: int) -> str:
        """Return the decoded identifier or string at `index`, or else the keyword there."""
        token = self[index]
        return token.text if token.name is not None or token.keyword == "?" else token.keyword

    def find_end(self, first: int, *stops: str) -> int:
        """Return the index of the next `;`, or of the next `)` or one of `stops` at the depth of token `first`."""
        depth = 0
        for index in range(first, len(self)):
            keyword = self._tokens[index].keyword
            if keyword == ";" or (not depth and (keyword == ")" or keyword in stops)):
                return index
            depth += (keyword == "(") - (keyword == ")")
        return len(self)

    def iter_list_items(self, first: int) -> Iterator[tuple[int, int]]:
        """Yield the start and stop indexes of each item of the comma-separated list that starts at `first`."""
        while self[stop := self.find_end(first, ",")].keyword == ",":
            yield first, stop
            first = stop + 1
        yield first, stop

    def create_stream(self) -> TokenStream:
        """Return a cursor at the first token."""
        return TokenStream(self.sql, self.lexer, self._tokens)

    def build_syntax_error(self, index: int) -> ProgrammingError:
        """Return the server's syntax error for the text from the token at `index`."""
        return build_syntax_error(f"near '{self.sql[self[index].start :][:60]}'")

    def parse_statement(self, first: int, stop: int) -> ParseResult | None:
        """Parse the tokens from `first` to `stop` as one statement. Return None if that fails."""
        tokens = self._tokens[first:stop]
        try:
            nodes = list(StatementParser(self.sql, self.lexer, tokens).read_statement().walk())
        except ParseError:
            return None
        except NestingDepthError, RecursionError:
            raise build_unsupported_error(f"SQL nested more than {MAX_NESTING} deep", "flatten it") from None
        starts = {token.start: index for index, token in enumerate(tokens, first)}
        ends = {token.end: index for index, token in enumerate(tokens, first)}
        items = [node for node in nodes if isinstance(node, s.SelectItem) and node.alias is None]
        return ParseResult(
            {starts[node.start] for node in nodes if isinstance(node, s.Column) and node.start in starts},
            [(starts[item.start], ends[item.end]) for item in items if item.start in starts and item.end in ends],
        )

    def apply_edits(self, edits: Iterable[Edit]) -> str:
        parts: list[str] = []
        offset = 0
        for start, end, text in sorted(edits):
            parts += (self.sql[offset:start], text)
            offset = end
        return "".join([*parts, self.sql[offset:]])


def fold_name(name: str) -> str:
    """Return `name` in upper case without accents. A server ignores both when it looks up functions and variables."""
    letters = unicodedata.normalize("NFKD", name.replace("ß", "s")).upper()
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _is_ambiguous_name(name: str) -> bool:
    """Return whether the unquoted `name`, which has a `$` or a non-ASCII character, could be read as several tokens."""
    if name[0] == "$" and "$" in name[1:]:  # MySQL reads $tag$ as a quote.
        return True
    if not name.isascii() and _AMBIGUOUS_CHARACTER.search(name):
        return True
    digits = _NUMERIC_PREFIX.match(name)
    return digits is not None and not name[digits.end()].isidentifier()
