"""The one reader of the text that XLA prints for a compiled program.

The text is no stable interface. Whatever does not have the expected form raises, because a line
that is skipped would make a total wrong.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, Self

import jax

from jaxguard._core.findings import Source


class CompilerTextError(RuntimeError):
    """XLA's text has a form that this release of jaxguard does not know."""

    def __init__(self, problem: str, text: str = "") -> None:
        excerpt = f": {text.strip()[:200]!r}" if text else ""
        super().__init__(
            f"jaxguard cannot read what the compiler of JAX {jax.__version__} wrote, and gives no "
            f"figures rather than wrong ones. Upgrade jaxguard, or use an older JAX. "
            f"{problem}{excerpt}"
        )


_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n", re.M)
_COMPUTATION_END = re.compile(r"\n\}(?:, execution_thread=.*)?(?:\n|\Z)")
# An attribute may span lines, so a line break alone does not end an instruction.
_NEXT_INSTRUCTION = re.compile(r"\n(?=  \S+(?: \S+)? = )")
_INSTRUCTION = re.compile(r"  (ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)(.*)", re.S)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"(\w+)\[([^\]]*)\](?:\{([^}]*)\})?")
_ELEMENT_BITS = re.compile(r"(?:bf|f|s|u|c)(\d+)(?:e\d+m\d+\w*)?")
_PACKED_BITS = re.compile(r"E\((\d+)\)")
_FRAME_ID = re.compile(r"stack_frame_id=(\d+)")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_TRIP_COUNT = re.compile(r'"known_trip_count":\{(?:"n":"(\d+)")?\}')
_NO_OPERANDS = ("parameter", "constant")
_BODY_ATTRIBUTES = {
    "while": ("body", "condition"),
    "conditional": ("branch_computations", "true_computation", "false_computation"),
    "call": ("to_apply",),
    "fusion": ("calls",),
    "async": ("calls",),
}


@dataclasses.dataclass(frozen=True)
class HloArray:
    """The type of an array on one device."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@functools.lru_cache(maxsize=4096)
def arrays_in(type_text: str) -> tuple[HloArray, ...]:
    """The arrays of a type, which may be a tuple.

    >>> [(str(array), array.bytes) for array in arrays_in("(bf16[8,4]{1,0}, pred[])")]
    [('bf16[8,4]', 64), ('pred[]', 1)]
    """
    found = _ARRAY.findall(type_text)
    if not found and type_text.strip("(), "):
        raise CompilerTextError("This is no type", type_text)
    return tuple(_array(*parts) for parts in found)


def _array(dtype: str, sizes: str, layout: str) -> HloArray:
    if dtype in ("token", "opaque"):
        return HloArray(dtype, (), 0)
    element = _ELEMENT_BITS.fullmatch("u8" if dtype == "pred" else dtype)
    extents = sizes.replace("<=", "").split(",") if sizes else []
    if element is None or not all(map(str.isdigit, extents)):
        raise CompilerTextError("This type is unknown", f"{dtype}[{sizes}]")
    shape = tuple(map(int, extents))
    # An element narrower than a byte takes a whole one, unless the layout packs it.
    packed = _PACKED_BITS.search(layout)
    bits = int(packed[1]) if packed else max(int(element[1]), 8)
    return HloArray(dtype, shape, -(-math.prod(shape) * bits // 8))


@dataclasses.dataclass(eq=False, slots=True)
class Instruction:
    """One line of a computation.

    Attributes:
        opcode: Without the `-start` of an asynchronous operation. Its `-done` is called `done`.
        type: That of the result. For an asynchronous operation, what its `done` gives.
        inside: The text between the parentheses, such as a parameter's number.
        attributes: The text after them.
        wraps_result: Whether the compiler holds the result in a tuple, beside the operands.
    """

    name: str
    opcode: str
    type: str
    operands: list["Instruction"]
    inside: str
    attributes: str
    computation: "Computation" = dataclasses.field(repr=False)
    users: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)
    wraps_result: bool = False

    @property
    def arrays(self) -> tuple[HloArray, ...]:
        return arrays_in(self.type)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def op_name(self) -> str:
        """JAX's name stack and primitive, as in `jit(step)/transpose(jvp())/mul`."""
        found = _OP_NAME.search(self.attributes)
        return found[1] if found else ""

    @property
    def frame(self) -> int:
        """The innermost frame of the Python stack that made it, or 0."""
        found = _FRAME_ID.search(self.attributes)
        return int(found[1]) if found else 0

    @property
    def trip_count(self) -> int | None:
        """How often a `while` runs its body, if the compiler knows."""
        found = _TRIP_COUNT.search(self.attributes)
        return int(found[1] or 0) if found else None

    @property
    def bodies(self) -> list["Computation"]:
        """What it runs: a loop's body and condition, the branches in order, or what it calls."""
        keys = _BODY_ATTRIBUTES.get(self.opcode, ())
        names = [name for key in keys for name in _NAME.findall(self.attribute(key) or "")]
        if keys and len(names) < (2 if self.opcode == "while" else 1):
            raise CompilerTextError(f"This {self.opcode} lacks a computation", self.attributes)
        return [self.computation.module.computation(name) for name in names]

    def attribute(self, key: str) -> str | None:
        """The text of an attribute that is a word, or a list in one pair of braces."""
        found = re.search(rf", {key}=(\{{[^}}]*\}}|[^,\s]+)", self.attributes)
        return found[1] if found else None


class Computation:
    """A function of the program. Most are fusions that nobody looks into, so parsing waits."""

    def __init__(self, module: "HloModule", name: str, text: str) -> None:
        self.module, self.name, self.text = module, name, text

    @property
    def instructions(self) -> dict[str, Instruction]:
        """By name, in the order in which they run."""
        return self._parsed[0]

    @property
    def root(self) -> Instruction:
        return self._parsed[1]

    @functools.cached_property
    def parameters(self) -> dict[int, Instruction]:
        found = (each for each in self.instructions.values() if each.opcode == "parameter")
        return {int(parameter.inside): parameter for parameter in found}

    @functools.cached_property
    def _parsed(self) -> tuple[dict[str, Instruction], Instruction]:
        instructions: dict[str, Instruction] = {}
        root = None
        for line in _NEXT_INSTRUCTION.split(self.text):
            found = _INSTRUCTION.fullmatch(line)
            if found is None:
                raise CompilerTextError("This is no instruction", line)
            is_root, name, type_text, opcode, inside, attributes = found.groups()
            operands = [] if opcode in _NO_OPERANDS else _operands(inside, instructions)
            instruction = Instruction(name, opcode, type_text, operands, inside, attributes, self)
            _join_halves(instruction)
            for operand in operands:
                operand.users.append(instruction)
            instructions[name] = instruction
            if is_root:
                root = instruction
        if root is None:
            raise CompilerTextError("This computation has no root", self.name)
        return instructions, root


def _operands(text: str, defined: dict[str, Instruction]) -> list[Instruction]:
    # Every fifth operand follows a comment with its place.
    names = (each.rpartition("*/")[2] for each in text.split(", ")) if text else ()
    try:
        return [defined[name.removeprefix("%")] for name in names]
    except KeyError:
        raise CompilerTextError("One of these operands is not defined", text) from None


def _join_halves(instruction: Instruction) -> None:
    """Make an asynchronous operation read as a plain one, followed by a `done` that is free."""
    if instruction.opcode.endswith("-start"):
        instruction.opcode = instruction.opcode.removesuffix("-start")
    elif instruction.opcode.endswith("-done"):
        instruction.opcode = "done"
        start = instruction.operands[0]
        if start.opcode != "get-tuple-element":  # Unless it started in a loop's previous trip.
            start.wraps_result, start.type = start.type != instruction.type, instruction.type


class HloModule:
    """A compiled program, as one device runs it."""

    def __init__(self, text: str) -> None:
        headers = list(_COMPUTATION.finditer(text))
        entries = [header[2] for header in headers if header[1]]
        if not text.startswith("HloModule ") or len(entries) != 1:
            raise CompilerTextError("This is no module with an entry computation", text)
        self._preamble = text[: headers[0].start()]
        self._computations: dict[str, Computation] = {}
        for header in headers:
            end = _COMPUTATION_END.search(text, header.end())
            if end is None:
                raise CompilerTextError("This computation has no end", header[0])
            body = text[header.end() : end.start()]
            self._computations[header[2]] = Computation(self, header[2], body)
        self.entry = self._computations[entries[0]]

    @classmethod
    def of(cls, compiled: Any) -> Self:
        """Read what `jax.jit(fn).lower(...).compile()` gave."""
        if not isinstance(compiled, jax.stages.Compiled):
            raise TypeError(
                f"this takes what jit(fn).lower(...).compile() gives, not {type(compiled).__name__}"
            )
        return cls(compiled.as_text() or "")

    def computation(self, name: str) -> Computation:
        if name not in self._computations:
            raise CompilerTextError("This computation is not defined", name)
        return self._computations[name]

    @property
    def device_count(self) -> int:
        header = self._preamble.partition("\n")[0]
        counts = re.findall(r", (?:num_partitions|replica_count)=(\d+)", header)
        return math.prod(map(int, counts))

    def stack(self, frame: int) -> Iterator[Source]:
        """The Python stack that ends in `frame`, innermost first."""
        while frame:
            if frame not in self._frames or self._frames[frame][1] >= frame:
                raise CompilerTextError("The table of stack frames is broken at", str(frame))
            source, frame = self._frames[frame]
            yield source

    @functools.cached_property
    def _frames(self) -> dict[int, tuple[Source, int]]:
        """Each frame's line, and its caller's frame."""
        files = {key: _unescape(name) for key, name in self._table("FileNames", r'"(.*)"')}
        functions = {
            key: _unescape(name).rpartition(".")[2]
            for key, name in self._table("FunctionNames", r'"(.*)"')
        }
        row = r"\{file_name_id=(\d+) function_name_id=(\d+) line=(\d+).*"
        places = {
            key: Source(files[file], int(line), functions[function])
            for key, file, function, line in self._table("FileLocations", row)
        }
        rows = self._table("StackFrames", r"\{file_location_id=(\d+) parent_frame_id=(\d+)\}")
        # The first frame has no caller. Some versions of XLA print each caller's number plus one.
        shift = int(rows[0][2]) if rows else 0
        return {int(key): (places[place], int(parent) - shift) for key, place, parent in rows}

    def _table(self, title: str, row: str) -> list[tuple[str, ...]]:
        text = self._preamble.partition(f"\n{title}\n")[2].partition("\n\n")[0].strip()
        rows = re.findall(rf"^(\d+) {row}$", text, re.M)
        if text and len(rows) != text.count("\n") + 1:
            raise CompilerTextError(f"The table {title} has another form", text)
        return rows


def _unescape(text: str) -> str:
    """XLA escapes as C does, with each byte of UTF-8 in octal."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


@dataclasses.dataclass(frozen=True)
class Occurrence:
    """An instruction, and the loops, conditionals and calls around it, outermost first."""

    instruction: Instruction
    enclosing: tuple[Instruction, ...]

    @property
    def loops(self) -> list[Instruction]:
        return [outer for outer in self.enclosing if outer.opcode == "while"]

    @property
    def count(self) -> int:
        """How often one call runs it. A loop of unknown length counts as one trip."""
        trips = (loop.trip_count for loop in self.loops)
        return math.prod(count for count in trips if count is not None)


def occurrences(
    computation: Computation, enclosing: tuple[Instruction, ...] = ()
) -> Iterator[Occurrence]:
    """Every instruction that is scheduled. Of a fusion's, only those beside a collective."""
    for instruction in computation.instructions.values():
        yield Occurrence(instruction, enclosing)
        for body in instruction.bodies:
            if instruction.opcode != "fusion" or "replica_groups=" in body.text:
                yield from occurrences(body, (*enclosing, instruction))
