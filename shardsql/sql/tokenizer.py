"""The tokenizer, which splits a statement as the server's lexer does.

The parsers and the proxy's authorizer read the same tokens, so the statement that is authorized is the one that is
planned. sqlglot's tokenizer is not used, because it differs from the server's in comments, whitespace and escapes.
"""

import functools
import re
from typing import NamedTuple

from sqlglot.dialects.mysql import MySQL
from sqlglot.tokenizer_core import TokenType

from shardsql.sql.lexer import COMMENT, IDENT_CHAR, Lexer

# All other keywords are identifiers to sqlglot, because its own keyword list covers many SQL dialects.
_OPERATOR_KEYWORDS = (
    "AND BETWEEN CASE COLLATE DIV ELSE ESCAPE IN IS LIKE MOD NOT NULL OR REGEXP RLIKE THEN WHEN XOR TRUE FALSE"
)
_OPERATOR_SYMBOLS = "<=> ->> -> != && := <= <> >= @@ ||"
"""The symbols of several characters. Each comes before any symbol that is its prefix."""
TOKEN_TYPES = MySQL.Tokenizer.SINGLE_TOKENS | {
    text: MySQL.Tokenizer.KEYWORDS[text]
    for text in (*_OPERATOR_KEYWORDS.split(), *_OPERATOR_SYMBOLS.split(), "MEMBER OF")
}
QUOTED_TOKEN_TYPES = frozenset(
    {TokenType.STRING, TokenType.NATIONAL_STRING, TokenType.HEX_STRING, TokenType.BIT_STRING, TokenType.IDENTIFIER}
)
_STRING_PREFIX_TYPES = {"N": TokenType.NATIONAL_STRING, "X": TokenType.HEX_STRING, "B": TokenType.BIT_STRING}
_INTEGER_GROUP_TYPES = {"integer": TokenType.NUMBER, "hex": TokenType.HEX_STRING, "bits": TokenType.BIT_STRING}


class Token(NamedTuple):
    start: int
    end: int
    """The offset just past the token."""
    token_type: TokenType
    """UNKNOWN for a control character, or for a quote or comment that is not closed."""
    text: str
    """The source text, or the decoded content of a plain string or a quoted identifier."""
    keyword: str
    """The text in upper case; `?` if it is quoted, `X?` for X'61' and the like, and `@` for a user variable."""
    name: str | None = None
    """The unquoted identifier, if the token could be one."""


END_TOKEN = Token(0, 0, TokenType.SENTINEL, "", "")


@functools.cache
def _compile_token_pattern(lexer: Lexer) -> re.Pattern[str]:
    """Compile a pattern that matches a comment or a token under the sql_mode of `lexer`, and names its kind."""
    name_end = rf"(?:{IDENT_CHAR}|['\"`?])"  # After a name and a dot, the server reads digits as another name.
    exponent = "[eE][-+]?[0-9]+"
    kinds = {
        "comment": COMMENT,
        "string": lexer.string_pattern,
        "prefixed_string": rf"(?<!\.)[nNxXbB](?=')(?:{lexer.string_pattern})",
        "quoted_name": '(?:`[^`]*+`)++|(?:"[^"]*+")++' if lexer.ansi_quotes else "(?:`[^`]*+`)++",
        "fraction": rf"(?<!{name_end}\.)(?:(?:[0-9]+\.[0-9]*|(?<!{name_end})\.[0-9]+)(?:{exponent})?|[0-9]+{exponent})",
        "integer": rf"[0-9]++(?!{IDENT_CHAR})",
        "hex": rf"0x[0-9a-fA-F]++(?!{IDENT_CHAR})",
        "bits": rf"0b[01]++(?!{IDENT_CHAR})",
        "bare_name": rf"{IDENT_CHAR}+",
        "variable": rf"@(?:{IDENT_CHAR}|\.)+",
        "unknown": r"/\*|['\"`\x00-\x08\x0e-\x1f\x7f]",
        "symbol": "|".join([*map(re.escape, _OPERATOR_SYMBOLS.split()), "[!-~]"]),
    }
    return re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items()), re.DOTALL)


def tokenize_sql(sql: str, lexer: Lexer) -> list[Token]:
    """Return the tokens of `sql` under the sql_mode of `lexer`, without comments and trailing semicolons."""
    matches = _compile_token_pattern(lexer).finditer(sql)
    tokens = [_build_token(match, lexer) for match in matches if match.lastgroup != "comment"]
    while tokens and tokens[-1].keyword == ";":
        tokens.pop()
    return tokens


def _build_token(match: re.Match[str], lexer: Lexer) -> Token:
    (start, end), text, kind = match.span(), match[0], match.lastgroup
    match kind:
        case "bare_name":
            keyword = text.upper() if text.isascii() else text
            return Token(start, end, TOKEN_TYPES.get(keyword, TokenType.VAR), text, keyword, text)
        case "symbol":
            # Under PIPES_AS_CONCAT, || has the precedence of ^.
            return Token(start, end, TOKEN_TYPES["^" if text == "||" and lexer.pipes_as_concat else text], text, text)
        case "integer" | "hex" | "bits":
            return Token(start, end, _INTEGER_GROUP_TYPES[kind], text, text.upper(), text)
        case "fraction":
            return Token(start, end, TokenType.NUMBER, text, text.upper())
        case "string":
            return Token(start, end, TokenType.STRING, lexer.unquote_string(text), "?")
        case "prefixed_string":
            return Token(start, end, _STRING_PREFIX_TYPES[text[0].upper()], text, f"{text[0].upper()}?")
        case "quoted_name":
            name = text[1:-1].replace(text[0] * 2, text[0])
            return Token(start, end, TokenType.IDENTIFIER, name, "?", name)
        case "variable":
            return Token(start, end, TokenType.PARAMETER, text, "@")
        case _:
            return Token(start, end, TokenType.UNKNOWN, text, text)
