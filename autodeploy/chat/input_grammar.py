"""Makes one terminal of a custom tool's Lark grammar or regular expression, for its input as a call spells that.

llguidance has no way to match a grammar inside a JSON string. Its lexer also takes as much as it can for each
terminal, and would take a part of the closing tag. A single terminal has neither fault. It cannot refer to itself,
so repetition by recursion becomes a loop, and true nesting is unrolled to a limit.
"""

import json
import re
from collections.abc import Iterator

import regex

from autodeploy.chat.lark import Lark, quoted, regex_terminal
from autodeploy.chat.tools import InputGrammar
from autodeploy.grammar import regex_grammar, rules_grammar

MAX_NESTING = 16
_NOTHING = "/[a&&b]/"
_ESCAPABLE = '"\\\n\r\t\b\f'
_UNESCAPED = r'[^"\\\x00-\x1f]'
_LARK_PIECE = re.compile(
    r"""(?:\#|//)[^\n]*|"(?:\\.|[^"\\])*"(?:i\b|\s*\.\.\s*"(?:\\.|[^"\\])*")?|/(?:\\.|[^/\\])+/[imslux]*"""
    r"""|->[ \t]*\w+|%\w+|~\s*\d+(?:\s*\.\.\s*\d+)?|\{[\d,\s]*\}|[A-Za-z_][\w-]*(?:\.-?\w+)?|\n(?=\s*\|)\s*|[^ \t\r]""",
    re.DOTALL,
)
_REGEX_PIECE = regex.compile(
    r"(?P<flags>\(\?[a-zA-Z-]*[:)])|\(\?P?<\w+>|\{[\d,\s]*\}|[()|*+?^$]|\\[AzZ]"
    r"|(?P<atom>(?P<class>\[\^?\]?(?:\\.|(?&class)|[^\]\\])*+\])|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|.)",
    regex.DOTALL,
)
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"({_DECIMAL})([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
# The terminals that `%import common` offers.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[a-fA-F0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": "[eE][+-]?[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


def _escaped_atom(atom: str, *, dot_takes_all: bool) -> str:
    """What matches one character of the atom's, as it stands in a JSON string."""
    if atom == ".":
        members, plain = [each for each in _ESCAPABLE if dot_takes_all or each != "\n"], _UNESCAPED
    elif len(atom) == 1 and atom >= " " and atom != '"':
        return atom
    else:
        for_python = re.sub(r"\\[xuU]\{(\w+)\}|\\.", lambda m: rf"\U{m[1]:0>8}" if m[1] else m[0], atom)
        try:
            members = [each for each in _ESCAPABLE if regex.fullmatch(for_python, each, regex.V1)]
        except regex.error as error:
            raise ValueError(f"{atom!r:.40} is not supported") from error
        plain = f"[{atom}&&{_UNESCAPED}]"
    escapes = (json.dumps(member)[1:-1].replace("\\", r"\\") for member in members)
    return f"(?:{plain}{''.join(f'|(?-i:{escape})' for escape in escapes)})"


def _rewritten_regex(pattern: str, *, escapes: bool) -> str:
    """A terminal matches all of its text, so the pattern loses its anchors."""
    pieces = []
    dot_takes_all = [False]  # In each group that is open.
    for found in _REGEX_PIECE.finditer(pattern):
        piece = found[0]
        if piece.startswith("(") and not piece.endswith(")"):
            dot_takes_all.append(dot_takes_all[-1])
        elif piece == ")":
            dot_takes_all.pop()
        if found["flags"]:
            switched_on, _, switched_off = piece.partition("-")
            if "x" in switched_on:
                raise ValueError("the flag x of a regular expression is not supported")
            dot_takes_all[-1] = "s" in switched_on or (dot_takes_all[-1] and "s" not in switched_off)
        if found["atom"] and escapes:
            piece = _escaped_atom(piece, dot_takes_all=dot_takes_all[-1])
        if piece not in ("^", "$", r"\A", r"\z", r"\Z"):
            pieces.append(piece)
    return regex_terminal(f"(?:{''.join(pieces)})")


def _statements(text: str) -> Iterator[list[str]]:
    """The pieces of each rule or directive, without comments and aliases."""
    pieces = [piece for piece in _LARK_PIECE.findall(text) if not piece.startswith(("#", "//", "->"))]
    statement: list[str] = []
    for piece, following in zip([*pieces, "\n"], [*pieces[1:], "", ""], strict=False):
        if piece[0] != "\n":
            statement.append(piece)
        elif statement and following != "|" and following[:1] != "\n":
            yield statement
            statement = []


def _alternatives(pieces: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    return alternatives


def _either(alternatives: list[list[str]], repeats: str = "") -> list[str]:
    pieces = [piece for alternative in alternatives for piece in ("|", *(alternative or ['""']))]
    return ["(", *pieces[1:], ")" + repeats] if alternatives else []


def _with_loops(name: str, body: list[str]) -> list[str]:
    """The same rule, in which an alternative that starts or ends with the rule itself is a repetition."""
    kinds: list[list[list[str]]] = [[], [], [], []]
    bases, before, after, between = kinds
    for pieces in _alternatives(body):
        starts = len(pieces) > 1 and pieces[0] == name and pieces[1][0] not in "*+?~{"
        ends = len(pieces) > 1 and pieces[-1] == name
        kind = between if starts and ends else after if starts else before if ends else bases
        kind.append(pieces[starts : len(pieces) - ends])
    operand = [*_either(before, "*"), *(_either(bases) or [_NOTHING]), *_either(after, "*")]
    return operand + _either([[*_either(between), *operand]] if between else [], "*")


class _Terminals:
    """Defines a terminal for each rule of a Lark grammar, at each depth of nesting."""

    def __init__(self, lark: Lark, text: str, *, escapes: bool) -> None:
        self._lark = lark
        self._escapes = escapes
        self._rules: dict[str, list[str]] = {}
        self._ignored: list[list[str]] = []
        self._tokens: dict[str, str] = {}
        self._defined: dict[tuple[str, int], str] = {}
        for statement in _statements(text):
            self._read(statement)
        self._ranks: dict[str, int] = {}
        if "start" not in self._rules:
            raise ValueError("no rule is named start")
        self._rank("start", set())

    def whole(self) -> str:
        return f"{self._terminal('start', 0)} {self._skipped()}"

    def _read(self, statement: list[str]) -> None:
        first, *rest = statement[statement[0] in ("?", "!") :]
        if first == "%import":
            names = (piece.removeprefix("common.") for piece in rest)
            self._rules |= {name: [regex_terminal(_COMMON[name])] for name in names if name in _COMMON}
        elif first == "%ignore":
            self._ignored.append(rest)
        elif rest[:1] == [":"]:
            name = first.partition(".")[0]  # A priority says nothing of what matches.
            self._rules[name] = _with_loops(name, rest[1:])
        else:
            raise ValueError(f"{' '.join(statement)!r:.60} is not supported")

    def _rank(self, name: str, seen: set[str]) -> None:
        """A rule ranks above all that it refers to, but for those by which it nests."""
        seen.add(name)
        for piece in self._rules[name]:
            if piece in self._rules and piece not in seen:
                self._rank(piece, seen)
        self._ranks[name] = len(self._ranks)

    def _skipped(self) -> str:
        pieces = (self._piece(piece, None, 0) for piece in _either(self._ignored, "*"))
        return self._lark.terminal(" ".join(pieces)) if self._ignored else ""

    def _terminal(self, name: str, depth: int) -> str:
        if depth > MAX_NESTING:
            return _NOTHING
        if (name, depth) not in self._defined:
            skipped = "" if name.isupper() else self._skipped()
            pieces = []
            for piece in self._rules[name]:
                is_token = piece[0] in '"/' or (piece in self._rules and piece.isupper())
                written = self._piece(piece, name, depth)
                pieces.append(f"({skipped} {written})" if skipped and is_token else written)
            self._defined[name, depth] = self._lark.terminal(" ".join(pieces))
        return self._defined[name, depth]

    def _piece(self, piece: str, within: str | None, depth: int) -> str:
        if piece in self._rules:
            nests = within is not None and not piece.isupper() and self._ranks[piece] >= self._ranks[within]
            return self._terminal(piece, 0 if piece.isupper() else depth + nests)
        if piece not in self._tokens:
            self._tokens[piece] = self._token(piece)
        return self._tokens[piece]

    def _token(self, piece: str) -> str:
        """A piece that names no rule."""
        if piece.startswith("/"):
            pattern, _, flags = piece[1:].rpartition("/")
            pattern = re.sub(r"\\.", lambda found: "/" if found[0] == r"\/" else found[0], pattern)
            return _rewritten_regex(f"(?{flags}){pattern}" if flags else pattern, escapes=self._escapes)
        if piece.startswith('"'):
            return self._literal(piece)
        if piece[0] in "()[]|*+?{" or re.match(r"~\s*\d", piece):
            return piece
        raise ValueError(f"{piece!r:.40} is not supported")

    def _literal(self, piece: str) -> str:
        """A string, which may ignore case, or a range of characters."""
        spellings = re.findall(r'"(?:\\.|[^"\\])*"', piece)
        as_json = (re.sub(r"\\x|\\.", lambda m: r"\u00" if m[0] == r"\x" else m[0], text) for text in spellings)
        texts = [json.loads(text, strict=False) for text in as_json]
        if len(texts) == 1 and not piece.endswith("i"):
            return quoted(quoted(texts[0])[1:-1] if self._escapes else texts[0])
        codes = ["".join(rf"\x{{{ord(character):x}}}" for character in text) for text in texts]
        pattern = f"[{'-'.join(codes)}]" if len(codes) == 2 else f"(?i){codes[0]}"
        return _rewritten_regex(pattern, escapes=self._escapes)


def input_terminal(lark: Lark, grammar: InputGrammar, *, escapes: bool) -> str:
    """With `escapes`, it matches the input as it stands between the quotes of a JSON string."""
    (regex_grammar if grammar.syntax == "regex" else rules_grammar)("its grammar", grammar.definition)
    try:
        if grammar.syntax == "regex":
            return lark.terminal(_rewritten_regex(grammar.definition, escapes=escapes))
        return lark.terminal(_Terminals(lark, grammar.definition, escapes=escapes).whole())
    except ValueError as error:
        raise ValueError(f"in its grammar, {error}") from error
