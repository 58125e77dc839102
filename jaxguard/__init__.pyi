from . import (
    checks as checks,
    costs as costs,
    gradients as gradients,
    probes as probes,
    recording as recording,
    shapes as shapes,
    staging as staging,
    testing as testing,
    tosa as tosa,
)
from ._core.errors import (
    ADRuleError as ADRuleError,
    DecodeError as DecodeError,
    GradientTransformError as GradientTransformError,
    GuardError as GuardError,
    GuardWarning as GuardWarning,
    SemanticError as SemanticError,
    ShapeGuardError as ShapeGuardError,
    TensorConflictError as TensorConflictError,
    WeightedAccumulationError as WeightedAccumulationError,
)
from ._core.findings import Finding as Finding, Severity as Severity, Source as Source
from ._core.kinds import (
    AccumulationKind as AccumulationKind,
    DecodeKind as DecodeKind,
    GradientKind as GradientKind,
    SemanticKind as SemanticKind,
    ShapeGuardKind as ShapeGuardKind,
    TensorConflictKind as TensorConflictKind,
)
from ._core.meta import TensorMeta as TensorMeta, UpperBound as UpperBound
from ._core.report import Report as Report
from ._core.spec import spec as spec
from .checks import RuleKind as RuleKind, Target as Target, check as check, jit as jit
from .costs import Card as Card, Cost as Cost, cost as cost, largest_batch as largest_batch
from .gradients import (
    Accumulator as Accumulator,
    AccumulatorStatus as AccumulatorStatus,
    DynamicLossScale as DynamicLossScale,
    GuardState as GuardState,
    SpikeSkipping as SpikeSkipping,
    Status as Status,
    apply_gradients as apply_gradients,
    cast as cast,
    check_gradients as check_gradients,
    clip_by_global_norm as clip_by_global_norm,
    guard as guard,
    keep_finite as keep_finite,
    microbatched as microbatched,
    scale as scale,
    status as status,
    unscale as unscale,
    value_and_grad as value_and_grad,
)
from .probes import (
    ProbeKind as ProbeKind,
    ProbeReport as ProbeReport,
    find_nonfinite as find_nonfinite,
    probe as probe,
)
from .recording import (
    Recorder as Recorder,
    observe as observe,
    read_run as read_run,
)
from .shapes import (
    ShapeTable as ShapeTable,
    bounded as bounded,
    expect as expect,
    infer_shapes as infer_shapes,
    local_names as local_names,
    require_exact as require_exact,
)
from .staging import (
    decode_batch as decode_batch,
    prefetch as prefetch,
    prepare_batch as prepare_batch,
    stage as stage,
)
