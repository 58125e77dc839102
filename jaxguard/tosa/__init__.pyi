from ._findings import (
    ArityFinding as ArityFinding,
    GraphFinding as GraphFinding,
    LimitFinding as LimitFinding,
    MismatchFinding as MismatchFinding,
    RankFinding as RankFinding,
)
from ._lowering.exporting import export as export
from ._requantizing.exporting import (
    Quantization as Quantization,
    QuantizedExport as QuantizedExport,
    export_quantized as export_quantized,
)
from ._rescaling import rescale as rescale
from ._target import Level as Level, Target as Target
from ._validator.validation import validate as validate
