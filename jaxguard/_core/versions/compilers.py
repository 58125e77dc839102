"""Lowering and compiling for devices that need not be present."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import (
    JaxprEqn,
    Primitive,
)
from jax.interpreters import mlir
from jaxlib import lapack, xla_client

# There, buffers that one branch changes and the other hands on are copied, unless the idle branch
# is the first on a CPU and the last on a GPU.
BRANCH_ORDER_CAUSES_COPIES = jax.__version_info__ < (0, 12, 2)


@functools.cache
def cpu_devices(count: int) -> tuple[Any, ...]:
    """That many CPU devices to compile for. They are a client's own, so JAX's stay as they are."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return tuple(client.devices())


def finish_registration(platform: str) -> None:
    """Give a plugin that came after JAX's start what the others got then: its partitioners."""
    bridge = sys.modules["jax._src.xla_bridge"]
    for callback in bridge._plugin_callbacks:
        callback(c_api=bridge._backend_factories[platform].c_api)


def device_list(devices: Iterable[Any]) -> Any:
    """Devices as a client's `compile` takes them."""
    return xla_client.DeviceList(tuple(devices))


def lower_for(
    traced: Any,
    platform: str,
    as_on_cpu: Iterable[Primitive],
    stand_ins: Mapping[Primitive, Callable[..., Any]],
) -> Any:
    """Lower what `jit(fn).trace` gave for a platform that need not be present.

    The primitives in `as_on_cpu` are lowered as for the CPU. JAX lowers a host callback only for a
    back end that is present, and it takes the same operands and sharding on all. A primitive's
    stand-in is a function of its results' types, its operands and its parameters.
    """

    def on_cpu(primitive: Primitive, context: Any, *operands: Any, **params: Any) -> Any:
        module = context.module_context.replace(
            platforms=("cpu",), backend=None, lowering_parameters=mlir.LoweringParameters()
        )
        inner = context.replace(module_context=module)
        results = mlir.lower_fun(functools.partial(primitive.bind, **params))(inner, *operands)
        if inner.tokens_out is not None:
            context.set_tokens_out(inner.tokens_out)
        return results

    def instead(fn: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
        return mlir.lower_fun(functools.partial(fn, context.avals_out, **params))(
            context, *operands
        )

    rules: Any = (
        *((each, functools.partial(on_cpu, each)) for each in as_on_cpu),
        *((each, functools.partial(instead, fn)) for each, fn in stand_ins.items()),
    )
    parameters = mlir.LoweringParameters(override_lowering_rules=rules or None)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def parameter_places(lowered: Any) -> list[int]:
    """Which input each parameter of the program is. JAX drops those that are never used.

    The tokens of ordered effects and the captured arrays come first, with negative places.
    """
    lowering = lowered._lowering
    tokens = [-1] * len(lowering.compile_args["ordered_effects"])
    kept = sorted(lowering.compile_args["kept_var_idx"])
    return tokens + [place - len(lowering.const_args) for place in kept]


CUDNN_ATTENTION_BACKWARD = "dot_product_attention_bwd_wrapper"
CUDNN_ATTENTION = ("dot_product_attention_fwd_wrapper", CUDNN_ATTENTION_BACKWARD)


@contextlib.contextmanager
def assuming_gpu_libraries(capability: tuple[int, int] = (9, 0)) -> Iterator[None]:
    """Trace and lower for a GPU that is not there. JAX would ask the card, cuDNN and cuSolver."""

    def is_at_least(wanted: str) -> bool:
        return capability >= tuple(map(int, wanted.split(".")))

    attention = sys.modules["jax._src.cudnn.fused_attention_stablehlo"]
    answers = [
        (attention, "check_cudnn_version", lambda: 91200),
        (attention, "check_compute_capability", is_at_least),
        (sys.modules["jax._src.lax.linalg"], "cuda_versions", None),
    ]
    with _gpu_libraries_lock, contextlib.ExitStack() as undo:
        for module, name, answer in answers if jax.default_backend() != "gpu" else ():
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, answer)
        yield


_gpu_libraries_lock = threading.RLock()


def runs_on_host(eqn: JaxprEqn) -> bool:
    """Whether `compute_on` sends it to the host. 0.10 can say so in an equation's context too."""
    place = eqn.params.get("compute_type") or getattr(eqn.ctx, "compute_type", None)
    return bool(place == "device_host")


def has_only_a_cpu_handler(name: str) -> bool:
    """Whether this process knows a foreign call's handler for the CPU, and none for a GPU."""
    jax.devices("cpu")  # Handlers wait to be registered until their back end starts.
    on_gpus = (xla_client.custom_call_targets(platform) for platform in ("CUDA", "ROCM"))
    return name in xla_client.custom_call_targets("cpu") and not any(name in x for x in on_gpus)


def is_lapack_handler(name: str) -> bool:
    return any(name == each for each, *_ in lapack.registrations()["cpu"])
