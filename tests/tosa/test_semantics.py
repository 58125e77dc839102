"""Each kind with its details, and reports that hold every fault once."""

import json
import pickle

import pytest

import jaxguard as jg
from jaxguard import tosa
from jaxguard.tosa._format.graph import Attributes, TosaValue
from tests.tosa.graphs import block, branch, file, findings, leaf, only_finding

LOOP = {"cond_graph": "cond", "body_graph": "body"}
STATE = TosaValue("state", "f32", (2,), bytes(8), variable="state")
READ = ("IDENTITY state -> y:f32[2]", Attributes("VARIABLE_READ"))


def loop(cond="GREATER x:f32[] x -> go:bool[]", body="ABS x:f32[] -> y:f32[]", result="f32[]"):
    main = block((f"WHILE_LOOP x:f32[] -> y:{result}", LOOP))
    return main, block(cond, name="cond"), block(body, name="body")


def nested(depth):
    names = ["main", *(f"r{i}" for i in range(depth))]
    return *map(branch, names, names[1:]), leaf(names[-1])


FAULTS = {
    "graph_io_must_be_tensor": (
        [block("RESHAPE x:f32[2] s:shape=2 -> y:f32[2]", outputs="y s")],
        {"path": "s", "role": "output", "index": 1},
    ),
    "invalid_arity": (
        [block("ADD x:f32[2] -> y:f32[2]")],
        {"operator": "ADD", "role": "input", "actual": 1, "minimum": 2, "maximum": 2},
    ),
    "tensor_list_limit": (
        [block((f"CONCAT x:f32[1] {'x ' * 64} -> y:f32[65]", {"axis": 0}))],
        {"operator": "CONCAT", "role": "input", "actual": 65, "limit": 64},
    ),
    "expected_tensor": (
        [block("ADD x:f32[1] s:shape=1 -> y:f32[1]")],
        {"operator": "ADD", "operator_index": 1, "role": "input", "index": 1, "path": "s"},
    ),
    "expected_shape": (
        [block("RESHAPE x:f32[2] s:i32[1]=2 -> y:f32[2]")],
        {"operator": "RESHAPE", "role": "input", "index": 1},
    ),
    "invalid_rank": (
        [block("GATHER x:f32[1,5,3] i:i32[4] -> y:f32[1,4,3]")],
        {"operator": "GATHER", "role": "input", "index": 1, "rank": 1, "minimum": 2, "maximum": 2},
    ),
    "unsupported_type_profile": (
        [block("EXP x:i32[2] -> y:i32[2]")],
        {"operator": "EXP", "actual": ("i32",)},
    ),
    "invalid_attribute": (
        [block(("REVERSE x:f32[2] -> y:f32[2]", {"axis": 3}))],
        {"attribute": "axis", "actual": 3},
    ),
    "invalid_shape": (
        [block("ABS x:f32[2,0] -> y:f32[2,0]")],
        {"path": "x", "actual": (2, 0)},
    ),
    "constant_required": (
        [block("MUL x:f32[2] x s:i8[1] -> y:f32[2]")],
        {"operator": "MUL", "role": "input", "index": 2},
    ),
    "invalid_constant_data": (
        [block("ADD x:f32[4] c:f32[4]=1,2,3 -> y:f32[4]")],
        {"operator": "CONST", "path": "c", "actual": 12, "expected": 16},
    ),
    "invalid_tensor_data": (
        [block("ABS x -> y:f32[2]", values=[TosaValue("x", "f32", (2,), bytes(3))])],
        {"path": "x", "actual": 3},
    ),
    "tensor_size_limit": (
        [block("ABS x:f32[32768,16384] -> y:f32[32768,16384]")],
        {"path": "x", "actual": 2**31, "limit": 2**31 - 1},
    ),
    "shape_value_limit": (
        [block(f"TILE x:f32[1] m:shape={2**31} -> y:f32[1]")],
        {"path": "m", "actual": 2**31, "limit": 2**31 - 1},
    ),
    "invalid_variable": (
        [block(READ, values=[STATE._replace(data=b"")])],
        {"path": "state"},
    ),
    "disconnected_symbol": (
        [block("ADD x:f32[2] w:f32[2] -> y:f32[2]", inputs="x")],
        {"operator": "ADD", "path": "w", "role": "input", "index": 1},
    ),
    "graph_input_produced": (
        [block("ABS x:f32[2] -> y:f32[2]", inputs="x y")],
        {"operator": "ABS", "path": "y"},
    ),
    "dataflow_cycle": (
        [block("ADD x:f32[2] b:f32[2] -> a:f32[2]", "ABS a -> b", "ABS b -> y:f32[2]")],
        {"operator": "ADD", "operator_index": 0},
    ),
    "unknown_control_flow_region": (
        [branch("main", "then", "missing"), leaf("then")],
        {"operator": "COND_IF", "attribute": "else_graph", "actual": "missing"},
    ),
    "control_flow_signature": (
        loop(body="CAST x:f32[] -> y:f16[]"),
        {"attribute": "body_graph", "role": "output", "actual": "f16[]", "expected": "f32[]"},
    ),
    "control_flow_cycle": (
        [branch("main", "a"), branch("a", "b"), branch("b", "a")],
        {"region": "b", "operator": "COND_IF"},
    ),
    "control_flow_nesting_limit": (
        nested(9),
        {"region": "r5", "actual": 9, "limit": 6},
    ),
    "invalid_envelope": (
        [block("ADD x:f32[2] nowhere -> y:f32[2]")],
        {"operator": "ADD", "path": "nowhere", "role": "input", "index": 1},
    ),
}


@pytest.mark.parametrize("kind", jg.SemanticKind)
def test_each_kind_has_its_details(kind):
    blocks, details = FAULTS[kind]
    finding = only_finding(*blocks)
    assert finding.kind is kind
    assert {name: getattr(finding, name) for name in details} == details

    report = tosa.validate(file(*blocks))
    assert json.loads(report.to_json())["findings"][0]["kind"] == kind
    with pytest.raises(jg.SemanticError) as raised:
        report.raise_errors()
    assert pickle.loads(pickle.dumps(raised.value)).findings == (finding,)


def test_the_whole_message():
    assert str(only_finding(block("ADD x:f32[2,1] w:f32[1,3] -> y:f32[2,1]"))) == (
        "error[invalid_shape]: ADD: output 0 has shape [2,1], but must have [2,3]\n"
        "  leaf: y\n"
        "  note: operator 0 of region 'main'"
    )


@pytest.mark.parametrize(
    "blocks",
    [
        loop(),
        nested(6),
        [block("ABS a:f32[2] -> y:f32[2]", "ABS x:f32[2] -> a")],
        [block("CUSTOM x:f32[2] -> y:i8[3] z:bool[]")],
        [block((f"CONCAT x:f32[1] {'x ' * 63} -> y:f32[64]", {"axis": 0}))],
        [block(f"IDENTITY x:i8[{2**31 - 1}] -> y:i8[{2**31 - 1}]")],
        [block(READ, ("IDENTITY y -> state", Attributes("VARIABLE_WRITE")), values=[STATE])],
        [
            block(
                "VARIABLE -> state",
                "VARIABLE_READ state -> y:f32[2]",
                "VARIABLE_WRITE y -> state",
                values=[STATE],
            )
        ],
    ],
    ids="loop nesting any_order custom list size variable variable_operators".split(),  # noqa: SIM905
)
def test_valid_graphs(blocks):
    assert findings(*blocks) == ()


def test_a_rank_past_the_level_is_reported_once():
    shape = "f32[1,1,1,1,1,1,2]"
    graph = block(f"ABS x:{shape} -> a:{shape}", f"ADD a x -> y:{shape}")
    finding = only_finding(graph)
    assert (finding.kind, finding.path) == ("invalid_rank", "x")
    assert (finding.rank, finding.minimum, finding.maximum) == (7, 0, 6)
    assert findings(graph, target="none") == ()


@pytest.mark.parametrize(
    ("kind", "blocks"),
    [
        ("invalid_shape", [block("ABS x:f32[2] -> a:f32[3]", "ADD a x -> y:f32[2]")]),
        ("invalid_shape", [block("ABS x:f32[2] -> a:f32[3]", "ABS a -> y:f32[3]")]),
        ("unsupported_type_profile", [block("ABS x:f32[2] -> a:f16[2]", "ADD a x -> y:f32[2]")]),
        ("unsupported_type_profile", [block("ABS x:i64[2] -> a:i64[2]", "ABS a -> y:i64[2]")]),
        ("disconnected_symbol", [block("MUL x:f32[2] x s:i8[1] -> y:f32[2]", inputs="x")]),
        ("invalid_constant_data", [block("MUL x:f32[2] x s:i8[1]=1,1 -> y:f32[2]")]),
        (
            "invalid_constant_data",
            [
                block(
                    "LOGICAL_NOT x -> y:bool[1]",
                    "CONST -> x",
                    values=[TosaValue("x", "bool", (1,), b"\2")],
                )
            ],
        ),
        ("invalid_arity", [block("ABS x:f32[2] ->", "ABS a:f32[2] -> y:f32[2]", inputs="x")]),
        (
            "invalid_rank",
            [block("ABS x -> y:f32[2]", values=[TosaValue("x", "f32", (), unranked=True)])],
        ),
        ("dataflow_cycle", [block("ABS a:f32[2] -> a")]),
        ("graph_input_produced", [block("ABS x:f32[2] -> x", inputs="x")]),
        ("control_flow_cycle", [branch("main", "main")]),
        ("control_flow_signature", loop(cond="ABS x:f32[] -> y:f32[]")),
        ("control_flow_signature", loop(body="ADD x:f32[] w:f32[] -> y:f32[]")),
        ("control_flow_signature", loop(result="f32[1]")),
        ("invalid_tensor_data", [block(READ, values=[STATE._replace(data=bytes(5))])]),
        ("invalid_variable", [block("VARIABLE_READ -> y:f32[2]")]),
        ("invalid_variable", [block("VARIABLE_WRITE x:f32[3] -> state", values=[STATE])]),
        ("invalid_variable", [block(READ, values=[STATE, STATE._replace(name="again")])]),
        ("invalid_variable", [block(READ, values=[STATE], inputs="state")]),
        ("invalid_variable", [block(values=[STATE._replace(dtype="i32")])]),
        (
            "invalid_variable",
            [block(values=[STATE]), block(name="other", values=[STATE._replace(shape=(1, 2))])],
        ),
    ],
)
def test_one_fault_is_one_finding(kind, blocks):
    assert only_finding(*blocks).kind == kind


def test_all_faults_come_in_one_report_in_order():
    main = block(
        "ABS x:f32[2] -> a:f32[3]",
        ("REVERSE a -> b:f32[3]", {"axis": 1}),
        "CLZ b -> c:f32[3]",
        "ABS d:f32[2] -> d",
        "ABS e:f32[2] -> e",
    )
    found = findings(main, branch("other", "main", "missing"))
    assert [(finding.region, finding.kind) for finding in found] == [
        ("main", "invalid_shape"),
        ("main", "invalid_attribute"),
        ("main", "unsupported_type_profile"),
        ("main", "dataflow_cycle"),
        ("main", "dataflow_cycle"),
        ("other", "control_flow_signature"),
        ("other", "unknown_control_flow_region"),
    ]


def test_control_flow_and_variables_need_their_extensions():
    assert "EXT-CONTROLFLOW" in only_finding(*loop(), target="PRO-FP").message
    assert "EXT-VARIABLE" in only_finding(block(READ, values=[STATE]), target="PRO-FP").message


def test_depth_and_length_need_no_recursion():
    assert only_finding(*nested(1500), target="none").actual == 1500
    ring = [f"ABS v{i}:f32[1] -> v{(i + 1) % 3000}" for i in range(3000)]
    assert only_finding(block(*ring)).kind == "dataflow_cycle"


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("PRO-FLOAT", ValueError, "unknown TOSA profile, extension or level 'PRO-FLOAT'"),
        ("int bf16", ValueError, "EXT-BF16 needs the profile PRO-FP"),
        ("8k none", ValueError, "one level"),
        (8, TypeError, "must be a jaxguard.tosa.Target or a string"),
    ],
)
def test_a_wrong_target_is_named(target, error, message):
    with pytest.raises(error, match=message):
        tosa.validate(file(leaf("main")), target)
