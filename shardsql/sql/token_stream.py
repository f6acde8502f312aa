"""A cursor over the tokens of a statement, for recursive descent parsers."""

from collections.abc import Callable
from typing import NoReturn

from sqlglot.tokenizer_core import TokenType

from shardsql.error_codes import ER_PARSE_ERROR
from shardsql.errors import ProgrammingError
from shardsql.sql.ast import TableName
from shardsql.sql.lexer import Lexer
from shardsql.sql.tokenizer import END_TOKEN, QUOTED_TOKEN_TYPES, Token, tokenize_sql

_NON_NAME_KEYWORDS = frozenset("(),.*=;@")


class ParseError(Exception):
    """The text is not SQL that this parser accepts. The server may still accept it."""


def build_syntax_error(cause: ParseError | str) -> ProgrammingError:
    """Return the server's syntax error (1064), with `cause` at the end of its message."""
    return ProgrammingError(ER_PARSE_ERROR, f"You have an error in your SQL syntax {cause}")


class TokenStream:
    """The tokens of one statement, with a cursor and the primitives of a recursive descent parser."""

    def __init__(self, sql: str, lexer: Lexer, tokens: list[Token] | None = None) -> None:
        """`tokens` restricts the stream to some of the tokens of `sql`. By default, `sql` is tokenized."""
        self.sql, self.lexer = sql, lexer
        self.tokens = tokenize_sql(sql, lexer) if tokens is None else tokens
        for token in self.tokens:
            if token.token_type == TokenType.UNKNOWN:
                is_unclosed = token.text.isprintable()
                raise ParseError("a quote or a comment is not closed" if is_unclosed else f"near {token.text!r}")
        self.keywords = ["" if token.token_type in QUOTED_TOKEN_TYPES else token.keyword for token in self.tokens]
        self.keywords += [""] * 4
        self._padded_tokens = [*self.tokens, END_TOKEN, END_TOKEN]
        self._index = 0

    @property
    def index(self) -> int:
        """The index of the next token."""
        return self._index

    @property
    def _current_token(self) -> Token:
        return self._padded_tokens[self._index]

    @property
    def _previous_token(self) -> Token:
        return self._padded_tokens[self._index - 1]

    @property
    def _lookahead_token(self) -> Token:
        return self._padded_tokens[self._index + 1]

    @property
    def keyword(self) -> str:
        """The next token in upper case; empty if it is quoted or the input has ended."""
        return self.keywords[self._index]

    def peek(self, lookahead: int) -> str:
        """Return the token `lookahead` positions after the next one, in upper case."""
        return self.keywords[self._index + lookahead]

    @property
    def at_end(self) -> bool:
        return self._index >= len(self.tokens)

    @property
    def next_start(self) -> int:
        """The offset of the next token."""
        return self.previous_end if self.at_end else self._current_token.start

    @property
    def previous_end(self) -> int:
        """The offset just past the last token consumed."""
        return self._previous_token.end if self._index else 0

    @property
    def end_offset(self) -> int:
        """The offset just past the statement's final token."""
        return self.tokens[-1].end if self.tokens else 0

    def is_at(self, *keywords: str) -> bool:
        """Return whether the next tokens are `keywords`, without consuming them."""
        return tuple(self.keywords[self._index : self._index + len(keywords)]) == keywords

    def accept(self, *keywords: str) -> bool:
        """Consume the sequence `keywords` if it comes next, and return whether it did."""
        if self.keywords[self._index] != keywords[0] or not self.is_at(*keywords):
            return False
        self._index += len(keywords)
        return True

    def accept_any(self, *keywords: str) -> str:
        """Consume and return the next token if it is one of `keywords`; otherwise return an empty string."""
        keyword = self.keyword
        if keyword not in keywords:
            return ""
        self._index += 1
        return keyword

    def expect(self, *keywords: str) -> None:
        """Consume the sequence `keywords`, or raise ParseError."""
        if not self.accept(*keywords):
            self.raise_parse_error()

    def read_token(self) -> Token:
        if self.at_end:
            self.raise_parse_error()
        self._index += 1
        return self._previous_token

    def raise_parse_error(self) -> NoReturn:
        raise ParseError(f"near '{self.sql[self.next_start : self.next_start + 60]}'")

    def read_name(self) -> str:
        token = self.read_token()
        if token.keyword in _NON_NAME_KEYWORDS:
            self._index -= 1
            self.raise_parse_error()
        return token.text

    def read_table_name(self) -> TableName:
        start, first = self.next_start, self.read_name()
        if self.accept("."):
            name = self.read_name()
            return TableName(start, self.previous_end, name, first)
        return TableName(start, self.previous_end, first)

    def read_variable_name(self) -> str:
        """Read `@name`, `@@name` or `@@scope.name`, and return it unquoted and in lower case."""
        name = self.read_token().text
        if name in ("@", "@@"):
            name += self.read_name()
        while not self.at_end and self.next_start == self.previous_end and self.accept("."):
            name += "." + self.read_name()
        return name.lower()

    def read_list[T](self, read_item: Callable[[], T]) -> tuple[T, ...]:
        """Read a comma-separated list, calling `read_item` for each item."""
        items = [read_item()]
        while self.accept(","):
            items.append(read_item())
        return tuple(items)

    def read_parenthesized[T](self, read_item: Callable[[], T]) -> tuple[T, ...]:
        """Read a parenthesized list, which may be empty, calling `read_item` for each item."""
        self.expect("(")
        items = () if self.keyword == ")" else self.read_list(read_item)
        self.expect(")")
        return items

    def skip_to(self, *stop_keywords: str) -> list[str]:
        """Skip to one of `stop_keywords` or an unmatched closing parenthesis, and return the skipped keywords."""
        start_index, depth = self._index, 0
        while not self.at_end and (depth or self.keyword not in (*stop_keywords, ")")):
            depth += (self.keyword == "(") - (self.keyword == ")")
            self._index += 1
        return self.keywords[start_index : self._index]

    def get_identifiers(self) -> set[str]:
        """Return every token that could be a table name, in lower case."""
        return {
            token.text.lower() for token in self.tokens if token.token_type in (TokenType.VAR, TokenType.IDENTIFIER)
        }
