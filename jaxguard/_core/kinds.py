"""The stable codes of the errors. The checker's rules and notes keep theirs beside their code."""

from enum import StrEnum, auto


class GradientKind(StrEnum):
    INVALID_SCALAR = auto()
    INVALID_DTYPE = auto()
    PARAMETER_MISMATCH = auto()
    QUANTIZED_GRADIENT = auto()
    UNKNOWN_PARAMETERS = auto()
    UNKNOWN_KEYWORD = auto()
    STALE_LOSS_SCALE = auto()
    AMBIGUOUS_SHARDING = auto()
    INSEPARABLE_BATCH = auto()


class AccumulationKind(StrEnum):
    GRADIENT = auto()
    INVALID_WEIGHT = auto()
    COUNTER_OVERFLOW = auto()
    EMPTY_WEIGHT = auto()
    INVALID_STATE = auto()


class ShapeGuardKind(StrEnum):
    LOCAL_WITHOUT_ATTACHED_GRAPH = auto()
    LOCAL_OUT_OF_BOUNDS = auto()
    MISSING_METADATA = auto()
    NON_EXACT_SHAPE = auto()
    CONSTRAINT_VIOLATION = auto()


class TensorConflictKind(StrEnum):
    """The attribute on which two observations disagree. Kinds sort as listed, not by spelling."""

    DTYPE = auto()
    DEVICE = auto()
    SHAPE = auto()
    LAYOUT = auto()
    REQUIRES_GRAD = auto()

    def _ahead_of(self, other: str) -> int:
        order = list(TensorConflictKind)
        return order.index(self) - order.index(TensorConflictKind(other))

    def __lt__(self, other: str) -> bool:
        return self._ahead_of(other) < 0 if type(other) is type(self) else NotImplemented

    def __le__(self, other: str) -> bool:
        return self._ahead_of(other) <= 0 if type(other) is type(self) else NotImplemented

    def __gt__(self, other: str) -> bool:
        return self._ahead_of(other) > 0 if type(other) is type(self) else NotImplemented

    def __ge__(self, other: str) -> bool:
        return self._ahead_of(other) >= 0 if type(other) is type(self) else NotImplemented


class AssertionKind(StrEnum):
    NOT_CAUSAL = auto()
    NOT_INDEPENDENT = auto()
    NOT_IGNORED = auto()
    MISMATCH = auto()


class OriginKind(StrEnum):
    NONFINITE = auto()


class LoopKind(StrEnum):
    KEY_REUSE = auto()
    STALE_STATE = auto()
    RECOMPILE = auto()
    REPEATED_BATCH = auto()


class CostKind(StrEnum):
    DOES_NOT_FIT = auto()
    TIGHT_FIT = auto()
    UNDONATED_STATE = auto()
    REPLICATED_ARRAY = auto()
    GATHERED_ARRAY = auto()
    MICROBATCH_REDUCTION = auto()
    KEPT_ATTENTION = auto()


class ProbeKind(StrEnum):
    LABEL_LEAK = auto()
    PADDING_LEAK = auto()
    EXAMPLE_MIXING = auto()
    WRONG_GRADIENT = auto()
    PRECISION_LOSS = auto()
    NOT_LEARNING = auto()


class DecodeKind(StrEnum):
    INFRASTRUCTURE = auto()
    UNSUPPORTED_DTYPE = auto()
    SAMPLE_TYPE_MISMATCH = auto()
    SIZE_OVERFLOW = auto()
    UNSUPPORTED_CODEC_CONTRACT = auto()
    CUDA = auto()
    METAL = auto()
    ACCELERATOR_INTEROP = auto()
    INVALID_STREAM = auto()


class SemanticKind(StrEnum):
    GRAPH_IO_MUST_BE_TENSOR = auto()
    INVALID_ARITY = auto()
    TENSOR_LIST_LIMIT = auto()
    EXPECTED_TENSOR = auto()
    EXPECTED_SHAPE = auto()
    INVALID_RANK = auto()
    UNSUPPORTED_TYPE_PROFILE = auto()
    INVALID_ATTRIBUTE = auto()
    INVALID_SHAPE = auto()
    CONSTANT_REQUIRED = auto()
    INVALID_CONSTANT_DATA = auto()
    INVALID_TENSOR_DATA = auto()
    TENSOR_SIZE_LIMIT = auto()
    SHAPE_VALUE_LIMIT = auto()
    INVALID_VARIABLE = auto()
    DISCONNECTED_SYMBOL = auto()
    GRAPH_INPUT_PRODUCED = auto()
    DATAFLOW_CYCLE = auto()
    UNKNOWN_CONTROL_FLOW_REGION = auto()
    CONTROL_FLOW_SIGNATURE = auto()
    CONTROL_FLOW_CYCLE = auto()
    CONTROL_FLOW_NESTING_LIMIT = auto()
    INVALID_ENVELOPE = auto()
