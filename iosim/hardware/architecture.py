"""What the cards of one design have in common: a file in data/architectures, or a user's own."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from iosim.formats.files import DATA, shipped_toml

_FOLDER = DATA / "architectures"
# The ways of multiplying that the model of time knows: by one warp from its registers, by a
# warpgroup from shared memory while it works on, and that with the sums in a memory of their own.
INSTRUCTIONS = ("mma", "wgmma", "tcgen05")
FEATURES = ("int8", "fp8", "async_copies", "tma", "dependent_launch", "clusters", "merged_reads")


class Cache(NamedTuple):
    name: str
    partitions: int = 1  # each serves its own SMs, and keeps its own copy of what they read
    warm_share: float = 0.95  # of its size: the inputs that stay in it from one call to the next
    # Of all partitions together. The first level takes both from the card.
    size_bytes: int = 0
    gb_per_s: float = 0.0


class Architecture(NamedTuple):
    """Counts are for one SM, and rates for one cycle of it."""

    name: str
    family: str  # a kernel has one set of constants for all of a family's cards
    stand_ins: tuple[str, ...]  # the families whose constants serve where it has none, in order
    warp_threads: int
    schedulers: int
    registers_per_thread: int  # at most
    blocks_per_sm: int  # at most
    reserved_shared_bytes: int  # the most that the driver takes for each block
    tensor_flops: int  # in 16 bits, unless the maker has slowed the tensor cores
    fp32_lanes: int
    exponentials: int
    shared_bytes: int
    instructions: Mapping[str, str]  # the maker's name for each of the INSTRUCTIONS that it has
    instruction: str  # the fastest of those
    caches: tuple[Cache, ...]  # from L2 outward
    peer_link: str  # the name of the link that joins its GPUs directly
    efficiency: Mapping[str, float]  # a calibrated rate over the datasheet's, by its name
    features: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()  # of "bf16" and "tf32"
    peer_mesh: bool = False  # that link is one for each pair of GPUs, and no switch
    platform: str = ""  # what its kernels are built for, by Triton's name: "cuda" or "hip"
    compile_target: str = ""  # such as "gfx942". In CUDA it is the card's compute capability
    library: str = ""  # its maker's kernel, which is the default for the calls that it takes
    compute_capabilities: tuple[str, ...] = ()  # none, unless CUDA runs on it
    tflops_per_watt: float | None = None  # in 16 bits: what the board's power limit sustains
    consumer_brand: str = ""  # cards with this in their driver's name differ in the next two
    consumer_clock: float = 1.0  # what they really run at, over their boost clock
    consumer_efficiency: Mapping[str, float] = {}
    figures: Mapping[str, float] = {}  # for a card that names it, and leaves them out
    source: str = ""  # of those figures

    def is_consumer(self, *driver_names: str) -> bool:
        brand = self.consumer_brand.lower()
        return bool(brand) and any(brand in name.lower() for name in driver_names)

    def to_table(self) -> dict[str, Any]:
        """The contents of an architecture file."""
        caches = [{k: v for k, v in level._asdict().items() if v} for level in self.caches]
        table = self._asdict() | {"caches": caches}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in table.items() if v or v == 0}

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "Architecture":
        fields: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in table.items()}
        fields["caches"] = tuple(Cache(**level) for level in table["caches"])
        return cls(**fields)


def inherited(table: Mapping[str, Any]) -> dict[str, Any]:
    """An architecture file, over the shipped one that it is `like`."""
    own = dict(table)
    if "like" not in own:
        return own
    base = _table(own.pop("like"))
    merged = {key: base.get(key, {}) | own.get(key, {}) for key in ("efficiency", "figures")}
    return base | own | merged


@cache
def _table(stem: str) -> dict[str, Any]:
    return inherited(shipped_toml(_FOLDER / f"{stem}.toml"))


@cache
def shipped_architecture(stem: str) -> Architecture:
    return Architecture.from_table(_table(stem))


@cache
def _stems() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def is_shipped(stem: str) -> bool:
    """A file with no `name` only holds what others share."""
    return stem in _stems() and "name" in _table(stem)


def shipped_architectures() -> dict[str, Architecture]:
    return {stem: shipped_architecture(stem) for stem in filter(is_shipped, _stems())}


@cache
def by_capability() -> dict[tuple[int, ...], str]:
    """The shipped architecture of each of NVIDIA's compute capabilities."""
    return {
        tuple(map(int, capability.split("."))): stem
        for stem, architecture in shipped_architectures().items()
        for capability in architecture.compute_capabilities
    }


def nearest_architecture(capability: tuple[int, ...]) -> str:
    """Only for a card that is surely NVIDIA's: other makers use the same numbers."""
    known = by_capability()
    return known[max((one for one in known if one <= capability), default=min(known))]


def stand_ins_of(family: str) -> tuple[str, ...]:
    """Any shipped family may stand in for one that is not."""
    known = {one.family: one.stand_ins for one in shipped_architectures().values()}
    return known.get(family, tuple(known))
