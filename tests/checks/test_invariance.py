"""No verdict on any program of the rules' tests depends on how it is spelt, placed or wrapped."""

import ast
import functools
import importlib
import itertools
import runpy
from pathlib import Path

import equinox as eqx
import jax
import pytest

from tests.checks.helpers import findings

FILES = sorted((Path(__file__).parent / "rules").glob("test_*.py"))
# The words that would be taken for evidence, if any were.
WORDS = ["batch", "state", "mask", "step", "remainder", "total", "grads", "relu", "promote_dtype"]
SCOPES = ["transpose", "jvp", "vmap", "rematted_computation"]
# Another jit around a donation, or a loop around a sharding or a Python number, changes the facts.
NOT_WRAPPED = ["test_wasted_donation", "auto_mesh", "python_counter", "devices_of_a_pmap"]


def programs(namespace):
    return {name: test for name, test in namespace.items() if hasattr(test, "programs")}


def original(file):
    return programs(vars(importlib.import_module(f"tests.checks.rules.{file.stem}")))


CASES = [(file, name) for file in FILES for name in original(file)]


class Respell(ast.NodeTransformer):
    """Puts a suggestive word before each parameter, variable, inner function and key of a dict."""

    def __init__(self, tree):
        nodes = list(ast.walk(tree))
        bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
        for test in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            bound |= {node.name for node in ast.walk(test) if isinstance(node, ast.FunctionDef)}
            bound.discard(test.name)
        # What is passed by keyword or named in a string is a part of an interface.
        fixed = {node.arg for node in nodes if isinstance(node, ast.keyword)} | {"__call__"}
        fixed |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        words = itertools.cycle(WORDS)
        self.names = {name: f"{next(words)}_{name}" for name in sorted(bound - fixed)}

        dicts = [node for node in nodes if isinstance(node, ast.Dict)]
        keys = {getattr(key, "value", None) for node in dicts for key in node.keys}
        self.keys = {key for key in keys if isinstance(key, str)} - {"state", "data"}

    def visit_Name(self, node):
        node.id = self.names.get(node.id, node.id)
        return node

    def visit_arg(self, node):
        node.arg = self.names.get(node.arg, node.arg)
        return node

    def visit_FunctionDef(self, node):
        node.name = self.names.get(node.name, node.name)
        decorators, node.decorator_list = node.decorator_list, []
        self.generic_visit(node)
        is_test = node.name.startswith("test_")
        node.decorator_list = decorators if is_test else list(map(self.visit, decorators))
        return node

    def visit_keyword(self, node):
        return node if node.arg == "donate_argnames" else self.generic_visit(node)

    def visit_Constant(self, node):
        if isinstance(node.value, str) and node.value in self.keys:
            node.value = f"mask_total_{node.value}_step"
        return node


@pytest.fixture(scope="module")
def respelt(tmp_path_factory):
    """The tests of a file, renamed, commented and installed."""
    folder = tmp_path_factory.mktemp("invariance") / "site-packages"
    folder.mkdir()

    @functools.cache
    def load(file):
        tree = ast.parse(file.read_text("utf-8"))
        lines = ast.unparse(Respell(tree).visit(tree)).splitlines()
        text = "".join(f"{line}  # float32, mode='drop', 0.999\n" for line in lines)
        (copy := folder / file.name).write_text(text, "utf-8")
        return programs(runpy.run_path(str(copy)))

    return load


def in_scopes(fn):
    for name in SCOPES:
        fn = jax.named_scope(name)(fn)
    return fn


def in_scan(fn):
    def once(*args):
        _, stacked = jax.lax.scan(lambda *_: (None, fn(*args)), None, length=1)
        return jax.tree.map(lambda result: result[0], stacked)

    return once


def wrapped(fn, *wrappers):
    """`fn` with its signature, and these around it. They see its arrays only."""

    @functools.wraps(fn, updated=())
    def outer(*args):
        arrays, others = eqx.partition(args, eqx.is_array)
        static_results = []

        def inner(arrays):
            results, static = eqx.partition(fn(*eqx.combine(arrays, others)), eqx.is_array)
            static_results.append(static)
            return results

        for wrap in wrappers:
            inner = wrap(inner)
        return eqx.combine(inner(arrays), static_results[0])

    return outer


def verdict(test, *wrappers):
    """For the mistake and for its twin, the kind and the severity of each finding."""
    verdicts = []
    for build in test.programs:
        fn, *args = build()
        found = findings(wrapped(fn, *wrappers) if wrappers else fn, *args, **test.declared)
        verdicts.append(sorted((finding.kind, finding.severity) for finding in found))
    return verdicts


ORDERS = list(itertools.permutations([jax.jit, jax.checkpoint, in_scan]))


@pytest.mark.parametrize(("file", "name"), CASES, ids=[f"{f.stem}-{name}" for f, name in CASES])
def test_a_verdict_survives(file, name, respelt):
    expected, other = verdict(original(file)[name]), respelt(file)[name]
    if any(word in f"{file.stem} {name}" for word in NOT_WRAPPED):
        assert verdict(other) == expected
    else:
        order = ORDERS[CASES.index((file, name)) % len(ORDERS)]
        assert verdict(other, in_scopes, *order) == expected
