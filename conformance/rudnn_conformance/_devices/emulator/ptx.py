"""From PTX text to a list of statements. Operands stay text until a statement first runs."""

import re
from dataclasses import dataclass, field
from pathlib import Path

SourceLine = tuple[str, int]

_TOKEN = re.compile(
    r"""//[ \t]*(?P<assembly>begin|end)[ ]inline[ ]asm | //.* | /\*[\s\S]*?\*/
      | \.loc\s+(?P<place>\d+\s+\d+\s+\d+)(?:.*?inlined_at\s+(?P<caller>\d+\s+\d+\s+\d+))?.*
      | (?P<brace>[{}])
      | (?P<label>[$\w]+):(?!:)(?:\s*\.branchtargets(?P<targets>[^;]*);)?
      | (?P<text>[^\s;][^;]*);""",
    re.VERBOSE,
)
_NOISE = re.compile(r"//.*|\.loc\s.*")
_PARAMETER = re.compile(r"\.param\b[^,]*?\.[bsuf](\d+)\b[^,]*?([$\w]+)(?:\[(\d+)\])?\s*(?:,|$)")
_ARRAY = re.compile(r"^(?:\.\w+ )?\.(?:global|const) .*\.b8 ([$\w]+)\[(\d+)\](?: = \{(.*)\})?;", re.MULTILINE)
_FUNCTION = re.compile(r"\.func\s*(\([^)]*\))?\s*([$\w]+)\s*\(([^)]*)\)[^;{]*\{")


@dataclass
class Scope:
    """The names declared within one pair of braces. Inline assembly repeats its labels and registers."""

    parent: "Scope | None" = None
    suffix: str = ""  # makes its registers' names unique
    function: str = ""  # that it lies in, unless that is the kernel itself
    registers: dict[str, int] = field(default_factory=dict)  # bits, by name or by the stem of a numbered range
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)

    def register(self, name: str) -> tuple[str, int] | None:
        """Its unique name and its width in bits."""
        if bits := self.registers.get(name) or self.registers.get(name.rstrip("0123456789") + "<"):
            return name + self.suffix, bits
        return self.parent.register(name) if self.parent else None

    def label(self, name: str) -> int:
        return self.labels[name] if name in self.labels or not self.parent else self.parent.label(name)


@dataclass(frozen=True, slots=True)
class Statement:
    text: str
    scope: Scope
    lines: tuple[SourceLine, ...]  # innermost first, then the calls that it was inlined into

    @property
    def code(self) -> str:
        return _NOISE.sub("", self.text).strip()

    @property
    def opcode(self) -> str:
        return next(word for word in self.code.split() if not word.startswith("@"))

    @property
    def place(self) -> str:
        places = [f"{Path(file).name}:{line}" for file, line in self.lines]
        return ", called from ".join(dict.fromkeys(places[:1] + places[-1:])) or f"`{self.opcode}`"


@dataclass
class Entry:
    """The one kernel in a PTX file, and the functions that it calls."""

    parameters: dict[str, int]  # bytes
    threads: int
    arrays: dict[str, bytes]  # constant tables and texts
    statements: list[Statement] = field(default_factory=list)
    start: int = 0  # the functions come first, so that lanes which call one are the first to run
    functions: dict[str, tuple[int, list[str]]] = field(default_factory=dict)  # the start and parameters of each
    # Where each lies in a thread's own memory, which also holds the parameters that are reached by address.
    local_names: dict[str, range] = field(default_factory=dict)
    local_bytes: int = 0

    def reserve(self, name: str, size: int) -> None:
        if size > len(self.local_names.get(name, ())):
            self.local_names[name] = range(self.local_bytes, self.local_bytes + size)
            self.local_bytes += -(-size // 16) * 16


def parse(ptx: str) -> Entry:
    preamble, _, rest = ptx.partition(".entry ")
    head, _, body = rest.partition("{")
    entry = Entry(
        parameters=_sizes_of(head[head.index("(") + 1 : head.index(")")]),
        threads=int(re.findall(r"\.(?:reqntid|maxntid) (\d+)", head)[0]),
        arrays={
            name: bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0")  # LLVM leaves out the last zeros
            for name, size, values in _ARRAY.findall(preamble)
        },
    )
    for name in re.findall(r"mov\.[bu]64\s+\S+, ([$\w]+);", body):
        if entry.parameters.get(name, 16) <= 8:  # LLVM may choose between two parameters by their addresses
            entry.reserve(name, entry.parameters[name])
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    for function in _FUNCTION.finditer(ptx):
        name, parameters = function[2], _sizes_of(function[3])
        for parameter, size in (parameters | _sizes_of((function[1] or "").strip("()"))).items():
            entry.reserve(parameter, size)
        entry.functions[name] = len(entry.statements), list(parameters)
        _read_body(entry, ptx[function.end() :], files, Scope(suffix=f"@{name}", function=name))
    entry.start = len(entry.statements)
    _read_body(entry, body, files, Scope())
    return entry


def with_source_at(ptx: str, kernel_file: Path) -> str:
    """Triton's cache goes by a kernel's text, so its PTX may name the files of another copy of that text."""
    named = re.search(r'\.file\s+1\s+"(.*?)"', ptx)
    if named is None or Path(named[1]) == kernel_file:
        return ptx
    then, now = Path(named[1]).parent, kernel_file.parent
    while then.name and then.name == now.name:  # up to the folder that was moved or copied
        then, now = then.parent, now.parent

    def moved(file: re.Match[str]) -> str:
        path = Path(file[2])
        if path == Path(named[1]):
            return f'{file[1]}"{kernel_file}"'
        guess = now / path.relative_to(then) if path.is_relative_to(then) else path
        return f'{file[1]}"{guess if guess.is_file() else path}"'

    return re.sub(r'(\.file\s+\d+\s+)"(.*?)"', moved, ptx)


def _sizes_of(parameters: str) -> dict[str, int]:
    return {name: int(bits) // 8 * int(count or 1) for bits, name, count in _PARAMETER.findall(parameters.strip())}


def _read_body(entry: Entry, body: str, files: dict[str, str], scope: Scope) -> None:
    in_assembly = False
    lines: tuple[SourceLine, ...] = ()
    lines_at: dict[str, tuple[SourceLine, ...]] = {}
    for token in _TOKEN.finditer(body):
        if text := token["text"]:
            if text.startswith("."):
                _declare(entry, scope, text)
            else:
                entry.statements.append(Statement(text, scope, lines))
        elif place := token["place"]:
            file, line, _ = place.split()
            # LLVM counts the lines of inline assembly as if they were lines of the source.
            if not in_assembly:
                own = ((files[file], int(line)),) if line != "0" else ()
                lines_at[place] = own + lines_at.get(token["caller"], ())
                lines = lines_at[place] or lines
        elif token["assembly"]:
            in_assembly = token["assembly"] == "begin"
        elif token["targets"]:
            scope.branch_tables[token["label"]] = token["targets"].replace(",", " ").split()
        elif token["label"]:
            scope.labels[token["label"]] = len(entry.statements)
        elif token["brace"] == "{":
            scope = Scope(scope, f"{scope.suffix}@{token.start()}", scope.function)
        elif token["brace"]:
            if scope.parent is None:
                return
            scope = scope.parent


def _declare(entry: Entry, scope: Scope, text: str) -> None:
    if registers := re.fullmatch(r"\.reg\s*\.(pred|[a-z]+(\d+)(x2)?)\s+([^.]*)", text):
        bits = 1 if registers[1] == "pred" else int(registers[2]) * (2 if registers[3] else 1)
        scope.registers |= dict.fromkeys(re.findall(r"([%$\w]+<?)(?:\d+>)?", registers[4]), bits)
    elif local := re.fullmatch(r"\.local .*\.b8\s+(\w+)\[(\d+)\]", text):
        entry.reserve(local[1], int(local[2]))
    else:
        for name, size in _sizes_of(text).items():
            entry.reserve(name, size)
