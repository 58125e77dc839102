"""A promotion makes a half-precision model's matmuls or convolutions run in float32.

One NumPy scalar, a float32 mask or a norm layer without a `dtype` is enough, and everything after
it stays wide: twice the memory, and no half-precision units.

Left alone: float32 that is cast back before the next matmul or ends in the loss, matmuls on what
your own code cast to float32, and `preferred_element_type`.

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
import linecache
from collections.abc import Iterator

from jaxguard._core.meta import short_dtype
from jaxguard._core.source import is_user_file
from jaxguard.checks.analyses import intent, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.ranges import turns
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class SilentUpcast(Suspicion):
    products: int
    flops: int


@rule(RuleKind.SILENT_UPCAST)
def find(program: Program) -> Iterator[Suspicion]:
    def is_model(value: Value) -> bool:
        return value.is_forward or not program.differentiates

    layers = (v for v in program.graph.values(*ops.PRODUCTS) if not ops.is_row_product(v))
    products = list(filter(is_model, layers))
    wide = [product for product in products if any(map(_is_wide, product.inputs))]
    if not wide:
        return
    steps = filter(_widens, program.graph.values(ops.CAST, *ops.PRODUCTS))
    origins, deliberate = _origins([step for step in steps if is_model(step)])
    by_cause = collections.defaultdict(list)
    for product in wide:
        if cause := _cause(product, origins, deliberate):
            by_cause[cause].append(product)
    total = sum(_flops(product, program) for product in products)
    for cause, widened in by_cause.items():
        if len(wide) < len(products) and _is_flax_head(cause, widened):
            continue
        half = next(operand for operand in cause.inputs if ops.is_half(operand.dtype))
        flops, count = sum(_flops(product, program) for product in widened), len(widened)
        yield SilentUpcast(
            kind=RuleKind.SILENT_UPCAST,
            message=f"{half} becomes {short_dtype(cause.dtype)} here, and so"
            f" {count} of {len(products)} matmuls and convolutions run in it",
            source=cause.source,
            path=next(filter(None, map(program.path, _partners(cause))), None),
            notes=(
                f"they are {flops / max(total, 1):.0%} of the forward pass, {flops:,} FLOPs;"
                f" the first is at {widened[0].source}",
            ),
            help=f"cast the float32 operand or the result to {half.dtype}; a NumPy scalar promotes,"
            " and so does a layer with float32 parameters and no `dtype`",
            products=count,
            flops=flops,
        )


def _is_wide(value: Value) -> bool:
    return ops.is_float(value.dtype) and not ops.is_half(value.dtype)


def _widens(value: Value) -> bool:
    return _is_wide(value) and any(ops.is_half(operand.dtype) for operand in value.inputs)


def _origins(widenings: list[Value]) -> tuple[dict[Value, Value], set[Value]]:
    """For each wide value the first widening that led to it, and which widenings were meant."""
    origins: dict[Value, Value] = {}
    deliberate = set()

    def wide_users(value: Value) -> Iterator[Value]:
        return (u for u in value.users if u not in origins and _is_wide(u) and not u.is_backward)

    for widening in widenings:
        partners = _partners(widening)
        if widening in origins or any(partner in origins for partner in partners):
            continue
        if widening.op != ops.CAST:
            if not partners:  # Half-precision operands, and a `preferred_element_type`.
                deliberate.add(widening)
        elif intent.is_explicit_cast(widening):
            frame = intent.caller(widening)
            if frame is None or not is_user_file(frame[0].co_filename):
                continue  # A layer's own statistics: what counts is whether it returns them.
            deliberate.add(widening)
        elif _is_minor(widening):
            continue
        origins.update(dict.fromkeys(reach([widening], wide_users), widening))
    return origins, deliberate


def _partners(widening: Value) -> list[Value]:
    """The wide operands that a half-precision value was promoted to match."""
    meetings = [user for user, _ in ops.uses(widening)] if widening.op == ops.CAST else [widening]
    operands = (operand for meeting in meetings[:1] for operand in meeting.inputs)
    return [x for x in operands if _is_wide(x) and ops.original(x) is not ops.original(widening)]


def _is_minor(cast: Value) -> bool:
    """Whether it only lets a half-precision bias or mask join what was float32 all along."""
    if any(user.op in ops.PRODUCTS for user, _ in ops.uses(cast)):
        return False
    sizes = (ops.size(ops.original(partner).shape) for partner in _partners(cast))
    return max(sizes, default=0) > ops.size(cast.shape)


def _cause(product: Value, origins: dict[Value, Value], deliberate: set[Value]) -> Value | None:
    origin = origins.get(product)
    if origin not in deliberate:
        return origin
    # What the user widened may meet float32 weights, but should not drag half-precision ones along.
    casts = [_last_cast(operand) for operand in product.inputs]
    if any(cast and intent.is_explicit_cast(cast) for cast in casts):
        return None
    return origin if any(casts) or _widens(product) else None


def _last_cast(value: Value) -> Value | None:
    while value.op in ops.RESHAPES:
        value = value.inputs[0]
    return value if value.op == ops.CAST and _widens(value) else None


def _is_flax_head(cause: Value, products: list[Value]) -> bool:
    """Flax traces `Dense(dtype=float32)` like a `Dense` that lacks its dtype."""
    if len(products) > 1 or not intent.is_flax_promotion(cause):
        return False
    if cause.source and "float32" in linecache.getline(cause.source.file, cause.source.line):
        return True
    later = reach(products, lambda value: (user for user in value.users if not user.is_backward))
    return not any(value.op in ops.PRODUCTS and value is not products[0] for value in later)


def _flops(product: Value, program: Program) -> int:
    left, right = product.inputs[:2]
    if product.op == "conv_general_dilated":
        summed = [right.shape[axis] for axis in product.params["dimension_numbers"].rhs_spec[1:]]
    elif product.op == "dot_general":
        summed = [left.shape[axis] for axis in product.params["dimension_numbers"][0][0]]
    else:
        summed = [left.shape[-1]]
    repeats = [turns(scope) for scope in product.scope.chain if scope.is_loop]
    return 2 * ops.size([*product.shape, *summed, *repeats])
