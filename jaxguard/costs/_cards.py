"""Accelerators, as data."""

import dataclasses
import difflib
import numbers


@dataclasses.dataclass(frozen=True)
class Card:
    """An NVIDIA GPU. The compiler needs only the first three fields; the rest default to an H100's.

    Attributes:
        name: What reports call it.
        memory: Its bytes of memory.
        compute_capability: As `(8, 9)` for an RTX 4090.
        bandwidth: The bytes that its memory moves in a second.
        flops: Its dense 16-bit matrix operations in a second, a multiply-add counting as two.
        cores: Its streaming multiprocessors.
        clock_ghz: Their highest clock.
        l2_cache: The bytes of its L2 cache.

    >>> Card("rtx4090", memory=24 * 2**30, compute_capability=(8, 9)).memory
    25769803776
    """

    name: str
    _: dataclasses.KW_ONLY
    memory: int
    compute_capability: tuple[int, int]
    bandwidth: float | None = None
    flops: float | None = None
    cores: int = 132
    clock_ghz: float = 1.98
    l2_cache: int = 50 * 2**20

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a card's name comes first, and is a string, not {self.name!r}")
        for field in ("memory", "bandwidth", "flops", "cores", "clock_ghz", "l2_cache"):
            value = getattr(self, field)
            if value is None and field in ("bandwidth", "flops"):
                continue
            if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
                raise ValueError(f"a card's {field} is a positive number, not {value!r}")
        for field in ("memory", "cores", "l2_cache"):  # People write 24e9.
            object.__setattr__(self, field, int(getattr(self, field)))
        if self.compute_capability not in _CORES:
            raise ValueError(
                f"compute_capability is {self.compute_capability!r}: "
                f"choose from {', '.join(map(str, _CORES))}"
            )


@dataclasses.dataclass(frozen=True)
class _Core:
    """What a compute capability fixes about each streaming multiprocessor."""

    shared_kib: int
    threads: int
    float_units: int
    reserved_kib: int = 1


_CORES = {
    (7, 5): _Core(shared_kib=64, threads=1024, float_units=64, reserved_kib=0),
    (8, 0): _Core(shared_kib=164, threads=2048, float_units=64),
    (8, 6): _Core(shared_kib=100, threads=1536, float_units=128),
    (8, 9): _Core(shared_kib=100, threads=1536, float_units=128),
    (9, 0): _Core(shared_kib=228, threads=2048, float_units=128),
    (10, 0): _Core(shared_kib=228, threads=2048, float_units=128),
    (10, 3): _Core(shared_kib=228, threads=2048, float_units=128),
    (12, 0): _Core(shared_kib=100, threads=1536, float_units=128),
}

# The SXM models, with the figures of XLA's own descriptions of them.
CARDS = {
    card.name: card
    for card in (
        Card(
            "a100",
            memory=85_100_068_864,
            compute_capability=(8, 0),
            bandwidth=2.03904e12,
            flops=312e12,
            cores=108,
            clock_ghz=1.41,
            l2_cache=40 * 2**20,
        ),
        Card(
            "h100",
            memory=84_942_979_072,
            compute_capability=(9, 0),
            bandwidth=3.35232e12,
            flops=989e12,
        ),
        Card(
            "h200",
            memory=151_397_597_184,
            compute_capability=(9, 0),
            bandwidth=4.8e12,
            flops=989e12,
        ),
        Card(
            "b200",
            memory=191_502_876_672,
            compute_capability=(10, 0),
            bandwidth=7.67232e12,
            flops=2225e12,
            cores=148,
            clock_ghz=1.965,
            l2_cache=132_644_864,
        ),
    )
}


def resolve_card(card: str | Card) -> Card:
    """The built-in card of that name, or `card` itself."""
    if isinstance(card, Card):
        return card
    if not isinstance(card, str):
        raise TypeError(f"a card is a name or a jaxguard.Card, not {card!r}")
    if card.lower() in CARDS:
        return CARDS[card.lower()]
    close = difflib.get_close_matches(card.lower(), CARDS, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(
        f"unknown card {card!r}: choose from {', '.join(CARDS)}, "
        f"or describe it with jaxguard.Card.{guess}"
    )


def target_config(card: Card) -> str:
    """The card as XLA reads it: a `GpuTargetConfigProto` in protobuf's text format."""
    core = _CORES[card.compute_capability]
    major, minor = card.compute_capability
    device = {
        "core_count": card.cores,
        "clock_rate_ghz": card.clock_ghz,
        "device_memory_size": card.memory,
        "memory_bandwidth": int(card.bandwidth or CARDS["h100"].bandwidth or 0),
        "l2_cache_size": card.l2_cache,
        "fpus_per_core": core.float_units,
        "threads_per_core_limit": core.threads,
        "shared_memory_per_core": core.shared_kib * 1024,
        "shared_memory_per_block_optin": (core.shared_kib - core.reserved_kib) * 1024,
        # These are the same on every card.
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    # The user's name for the card stays out, so that it needs no quoting.
    return (
        f"gpu_device_info {{ {fields} }} dnn_version_info {{ major: 9 minor: 10 }} "
        f'platform_name: "CUDA" device_description_str: "NVIDIA sm_{major}{minor}"'
    )
