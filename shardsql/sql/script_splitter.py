"""Splitting a streamed script into statements, as the mysql client does."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardsql.sql.lexer import Lexer

_UP_TO_LAST_WHITESPACE = re.compile(r".*\s", re.DOTALL)
_NON_WHITESPACE = re.compile(r"\S")
_DELIMITER_LINE = re.compile(r"(?i)delimiter(?=[ \t])")
_COMMENT_OPENERS = ("#", "--", "/*")


class ScriptStatement(NamedTuple):
    """One statement of a script, with the number of the line that it starts on."""

    sql: str
    line: int


@functools.cache
def _compile_token_pattern(delimiter: str) -> re.Pattern[str]:
    """Compile a pattern for `delimiter` and the start of a quote or comment.

    /*! ... */ is not a comment here, because the server may execute its contents.
    """
    return re.compile(rf"{re.escape(delimiter)}|['\"`#]|--(?=\s)|/\*(?!M?!)")


@functools.cache
def _compile_closing_pattern(opening: str, escapes: bool) -> re.Pattern[str]:
    """Compile a pattern for the rest of the quote or comment that `opening` starts.

    A doubled quote needs no rule: it closes the string and reopens it.
    """
    if opening in "'\"`":
        return re.compile(rf"(?s)(?:[^{opening}\\]++|\\.)*+{opening}" if escapes else rf"[^{opening}]*+{opening}")
    return re.compile(r".*?\*/" if opening == "/*" else r"[^\n]*+\n", re.DOTALL)


class ScriptSplitter:
    """An incremental splitter that buffers one statement at a time.

    `get_lexer` is called on each use, because a script can change its own sql_mode.
    """

    def __init__(self, get_lexer: Callable[[], Lexer]) -> None:
        self._get_lexer = get_lexer
        self._delimiter = ";"
        self._line = self._first_line = 1
        self.discard_partial()

    def discard_partial(self) -> None:
        """Discard the incomplete statement."""
        self._fragments: list[str] = []
        self._open_token = ""
        """The token that opened the current quote, comment or DELIMITER line; empty outside one."""
        self._unread = ""

    @property
    def has_partial_statement(self) -> bool:
        return bool(self._fragments or self._open_token)

    def feed(self, text: str) -> Iterator[ScriptStatement]:
        """Consume `text` and yield each statement that it completes."""
        # No token that we search for spans whitespace, so a chunk that ends in whitespace can be scanned alone.
        prefix = _UP_TO_LAST_WHITESPACE.match(text)
        if prefix is None:
            self._unread += text
            return
        text, self._unread = self._unread + prefix[0], text[prefix.end() :]
        offset = 0
        while offset < len(text):
            if self._open_token:
                offset = self._read_enclosed(text, offset)
            elif not self._fragments and text[offset].isspace():
                match = _NON_WHITESPACE.search(text, offset)
                offset = self._consume_text(text, offset, match.start() if match else len(text), keep=False)
            elif not self._fragments and (command := _DELIMITER_LINE.match(text, offset)):
                self._open_token, offset = "delimiter", command.end()
            elif (token := _compile_token_pattern(self._delimiter).search(text, offset)) is None:
                offset = self._consume_text(text, offset, len(text), keep=True)
            elif token[0] == self._delimiter:
                self._consume_text(text, offset, token.start(), keep=True)
                offset = token.end()
                yield from self._emit_statement()
            else:
                leading_comment = token[0] in _COMMENT_OPENERS and token.start() == offset and not self._fragments
                self._open_token, offset = (
                    token[0],
                    self._consume_text(text, offset, token.end(), keep=not leading_comment),
                )

    def flush(self) -> Iterator[ScriptStatement]:
        """Yield the last statement, which needs no delimiter."""
        yield from self.feed("\n")
        yield from self._emit_statement()

    def _read_enclosed(self, text: str, offset: int) -> int:
        opening, lexer = self._open_token, self._get_lexer()
        is_string = opening == "'" or (opening == '"' and not lexer.ansi_quotes)
        closing = _compile_closing_pattern(opening, is_string and lexer.backslash_escapes).match(text, offset)
        offset = self._consume_text(
            text, offset, closing.end() if closing else len(text), bool(self._fragments) or opening == "delimiter"
        )
        if closing:
            self._open_token = ""
            if opening == "delimiter":
                arguments, self._fragments = "".join(self._fragments).split(), []
                self._delimiter = arguments[0] if arguments else self._delimiter
        return offset

    def _consume_text(self, text: str, start: int, end: int, keep: bool) -> int:
        if keep and end > start:
            if not self._fragments:
                self._first_line = self._line
            self._fragments.append(text[start:end])
        self._line += text.count("\n", start, end)
        return end

    def _emit_statement(self) -> Iterator[ScriptStatement]:
        sql, self._fragments = "".join(self._fragments).rstrip(), []
        if sql:
            yield ScriptStatement(sql, self._first_line)
