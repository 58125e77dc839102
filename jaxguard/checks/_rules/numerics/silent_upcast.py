"""A promotion makes a half-precision model's matmuls or convolutions run in float32.

One NumPy scalar, a float32 mask or a norm layer without a `dtype` is enough. Everything after it
stays in float32, takes twice the memory, and cannot use the half-precision units.

A Flax layer that asks for float32 is traced like one that lacks its `dtype`. So one such layer is
left alone at the model's end, and gets a note elsewhere if it does under a tenth of the work.

Left alone:

- Float32 values that are cast back before the next matmul, or that end in the loss.
- Matmuls on values that were explicitly cast to float32.
- `preferred_element_type`.

Bad:

```python
def attend(q, k, v):
    return jax.nn.softmax(q @ k.T / np.sqrt(64)) @ v

report = jg.check(attend, *[jnp.ones((8, 64), jnp.bfloat16)] * 3)
```

Good:

```python
def attend(q, k, v):
    return jax.nn.softmax(q @ k.T / 64**0.5) @ v

report = jg.check(attend, *[jnp.ones((8, 64), jnp.bfloat16)] * 3)
```
"""

import collections
import dataclasses
from collections.abc import Container, Iterator, Sequence

from jaxguard._core.findings import Severity
from jaxguard._core.meta import short_dtype
from jaxguard._ir.links import Reduced, is_array_axis
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_STATISTICS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
_SMALL_SHARE = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SilentUpcast(Suspicion):
    products: int
    flops: int


@rule(RuleKind.SILENT_UPCAST)
def find(program: Program) -> Iterator[Suspicion]:
    def is_in_model(value: Value) -> bool:
        # An optimizer's matmuls, such as a preconditioner's, are in float32 on purpose.
        return value.is_forward or not program.differentiates

    layers = [value for value in program.values(*ops.MATMULS) if not ops.is_row_product(value)]
    products = list(filter(is_in_model, layers))
    wide = [product for product in products if any(map(_is_wide, product.inputs))]
    if not wide:
        return
    widenings = filter(_widens, program.values(ops.CAST, *ops.MATMULS))
    spread = _WideningSpread(list(filter(is_in_model, widenings)), wide)
    by_cause = collections.defaultdict(list)
    for product in wide:
        if cause := spread.cause(product):
            by_cause[cause].append(product)

    for cause, widened in by_cause.items():
        finding = _finding(cause, widened, products, program)
        is_one_layer = len(widened) == 1 and len(wide) < len(products)
        # Flax traces a layer that asks for float32 like one that lacks its `dtype`.
        if is_one_layer and intent.is_flax_promotion(cause):
            if _is_head(widened[0]):
                continue  # Logits are commonly computed in float32.
            if finding.flops < _SMALL_SHARE * sum(map(_flops, products)):
                finding = dataclasses.replace(finding, severity=Severity.NOTE)
        yield finding


def _finding(
    cause: Value, widened: Sequence[Value], products: Sequence[Value], program: Program
) -> SilentUpcast:
    half = next(operand for operand in cause.inputs if ops.is_half(operand.dtype))
    flops, total = sum(map(_flops, widened)), sum(map(_flops, products))
    return SilentUpcast(
        kind=RuleKind.SILENT_UPCAST,
        message=f"{half} becomes {short_dtype(cause.dtype)} here, and so"
        f" {len(widened)} of {len(products)} matmuls and convolutions run in it",
        path=next(filter(None, map(program.path, _partners(cause))), None),
        notes=(
            f"they are {flops / max(total, 1):.0%} of the forward pass, {flops:,} FLOPs;"
            f" the first is at {written_at(widened[0])}",
        ),
        help=f"cast the float32 operand or the result to {half.dtype}; a NumPy scalar promotes,"
        " and so does a layer with float32 parameters and no `dtype`",
        products=len(widened),
        flops=flops,
        **place(cause),
    )


def _is_wide(value: Value) -> bool:
    """Whether `value` is a float of more than 16 bits."""
    return ops.is_float(value.dtype) and not ops.is_half(value.dtype)


def _widens(value: Value) -> bool:
    return _is_wide(value) and any(ops.is_half(operand.dtype) for operand in value.inputs)


class _WideningSpread:
    """For each wide value on the way to one of `products`, the first widening that led to it."""

    def __init__(self, widenings: Sequence[Value], products: Sequence[Value]) -> None:
        self._origins: dict[Value, Value] = {}
        self._deliberate: set[Value] = set()
        self._on_the_way = set(search.reach(products, lambda v: filter(_is_wide, v.inputs)))
        for widening in widenings:
            if widening in self._on_the_way and widening not in self._origins:
                self._add(widening)

    def cause(self, product: Value) -> Value | None:
        """The widening to blame for a wide matmul, or `None` if it was asked for or has none."""
        origin = self._origins.get(product)
        if origin not in self._deliberate:
            return origin
        casts = list(filter(None, map(_last_cast, product.inputs)))
        if any(map(intent.is_explicit_cast, casts)):
            return None  # As in `h.astype(float32) @ w`.
        # What the user widened may meet float32 weights, but should not drag half ones along.
        if casts or _widens(product):
            return origin
        return None

    def _add(self, widening: Value) -> None:
        partners = _partners(widening)
        if any(partner in self._origins for partner in partners):
            return  # It only follows an earlier widening.
        if widening.op != ops.CAST:
            # A matmul with half-precision operands is wide through its `preferred_element_type`.
            if not partners:
                self._deliberate.add(widening)
            self._spread_from(widening)
        elif intent.is_explicit_cast(widening):
            self._deliberate.add(widening)
            # A norm layer takes its statistics in float32. What counts is what it returns.
            self._spread_from(widening, stop_at=_STATISTICS)
        elif not _only_joins_float32(widening, partners):
            self._spread_from(widening)

    def _spread_from(self, widening: Value, stop_at: Container[str] = ()) -> None:
        """Make `widening` the origin of the wide values after it that have none yet."""

        def wide_users(value: Value) -> Iterator[Value]:
            for user in value.users:
                if user.op in stop_at:
                    continue
                if user in self._on_the_way and user not in self._origins:
                    yield user

        self._origins.update(dict.fromkeys(search.reach([widening], wide_users), widening))


def _partners(widening: Value) -> list[Value]:
    """The wide operands that a half-precision value was promoted to match."""
    # A matmul takes mixed operands as they are. Other operations have a cast put before them.
    meeting = next(search.uses(widening), None) if widening.op == ops.CAST else widening
    if meeting is None:
        return []
    own = ops.original(widening)
    return [x for x in meeting.inputs if _is_wide(x) and ops.original(x) is not own]


def _only_joins_float32(cast: Value, partners: Sequence[Value]) -> bool:
    """Whether `cast` only lets a half-precision bias or mask join what was float32 all along."""
    if any(user.op in ops.MATMULS for user in search.uses(cast)):
        return False
    return any(ops.size(ops.original(x).shape) > ops.size(cast.shape) for x in partners)


def _last_cast(value: Value) -> Value | None:
    """The cast from half precision that `value` is, reshapes aside."""
    while value.op in ops.RESHAPES:
        value = value.inputs[0]
    if value.op == ops.CAST and _widens(value):
        return value
    return None


def _is_head(product: Value) -> bool:
    """Whether no other matmul follows `product` in the forward pass."""

    def forward_users(value: Value) -> list[Value]:
        return [user for user in value.users if not user.is_backward]

    later = search.reach(forward_users(product), forward_users)
    return not any(value.op in ops.MATMULS and value is not product for value in later)


def _flops(product: Value) -> int:
    left, right = product.inputs[:2]
    links = [link for link in product.links() if isinstance(link, Reduced) and link.operand == 1]
    summed = [right.shape[link.source] for link in links if is_array_axis(link.source)]
    if product.op == "ragged_dot_general":
        summed = [left.shape[-1]]  # Each row meets the weights of one group only.
    return 2 * ops.size([*product.shape, *summed]) * ops.repeats(product)
