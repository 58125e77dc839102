"""Small TOSA graphs from text.

A value is `name:f32[2,3]`, and a constant `name:i8[1]=0` or `name:shape=2,3`. An operator is
`NAME inputs -> outputs`, with its attributes in a dict after it. A value is declared at its first
mention. Those that no operator writes are the block's inputs, and those that none reads are its
outputs.
"""

import re

import numpy as np

from jaxguard import tosa
from jaxguard.tosa._format.graph import (
    Attributes,
    Block,
    Operator,
    Region,
    TosaGraph,
    TosaValue,
    Version,
)
from jaxguard.tosa._format.writer import write_graph
from tests.tosa.numpy_tosa import DTYPES

_VALUE = re.compile(r"(\w+):(\w+)(?:\[([-\d,]*)\])?(?:=(\S*))?")


def block(*lines, name="main", inputs=None, outputs=None, values=()):
    declared, operators = {value.name: value for value in values}, []

    def mention(word):
        if match := _VALUE.fullmatch(word):
            word, dtype, shape, data = match.groups()
            shape = tuple(map(int, filter(None, (shape or "").split(","))))
            numbers = np.array([float(x) for x in (data or "").split(",") if x])
            if dtype == "shape" and data is not None:
                shape = numbers.shape
            content = b"" if data is None else numbers.astype(DTYPES[dtype]).tobytes()
            declared[word] = TosaValue(word, dtype, shape, content)
            if data is not None:
                maker = "CONST_SHAPE" if dtype == "shape" else "CONST"
                operators.append(Operator(maker, (), (word,), Attributes(maker)))
        return word

    for line in lines:
        text, fields = (line, {}) if isinstance(line, str) else line
        (operator, *read), written = (side.split() for side in text.split("->"))
        read, written = tuple(map(mention, read)), tuple(map(mention, written))
        table = fields if not isinstance(fields, dict) else Attributes(operator, (*fields.items(),))
        operators.append(Operator(operator, read, written, table))
    read = {name for operator in operators for name in operator.inputs}
    written = {name for operator in operators for name in operator.outputs}
    plain = [value.name for value in declared.values() if value.variable is None]
    inputs = [n for n in plain if n not in written] if inputs is None else inputs.split()
    outputs = [n for n in plain if n not in read] if outputs is None else outputs.split()
    return Block(name, inputs, outputs, list(declared.values()), operators)


def file(*blocks, version=(1, 0, 0, False)):
    return write_graph(TosaGraph([Region(b.name, [b]) for b in blocks], Version(*version)))


def findings(*blocks, target=None):
    return tosa.validate(file(*blocks), target).findings


def only_finding(*blocks, target=None):
    found = findings(*blocks, target=target)
    assert len(found) == 1, "\n".join(map(str, found))
    return found[0]


def pool(**changes):
    return {"kernel": (2, 2), "stride": (2, 2), "pad": (0, 0, 0, 0)} | changes


def conv(**changes):
    return {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1), "acc_type": "f32"} | changes


def branch(name, then, otherwise=None):
    fields = {"then_graph": then, "else_graph": otherwise or then}
    return block(("COND_IF c:bool[1]=1 x:f32[2] -> y:f32[2]", fields), name=name)


def leaf(name):
    return block("ABS x:f32[2] -> y:f32[2]", name=name)
