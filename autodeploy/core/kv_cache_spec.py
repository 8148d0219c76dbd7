"""What a group of layers keeps between steps: pages of the KV cache, or a state. The compiler derives these."""

from dataclasses import dataclass, field

from autodeploy.kernels.attention_spec import Lookback

STATE_TABLE_SUFFIX = "_state_slots"


@dataclass(frozen=True)
class KVCacheSpec:
    """The layers of one graph that keep the same tokens. They share a pool of pages, and a page table per sequence."""

    graph: str  # "target", or the name of one of the drafter's graphs.
    num_layers: int
    bytes_per_token: int  # Over all of its layers.
    lookback: Lookback = field(default_factory=Lookback)
    is_latent: bool = False  # Whether it holds latent attention's compressed form, in place of keys and values.

    @property
    def kind(self) -> str:
        """Such as "full", "window128" or "latent"."""
        parts = ["latent"] if self.is_latent else []
        parts += [f"{name}{size}" for name, size in self.lookback._asdict().items() if size]
        return "_".join(parts) or "full"

    @property
    def name(self) -> str:
        """The name of its page table among the graph's inputs."""
        return f"{self.graph}_{self.kind}_pages"

    @property
    def is_drafter(self) -> bool:
        return self.graph != "target"

    def page_bytes(self, page_size: int) -> int:
        return page_size * self.bytes_per_token


@dataclass(frozen=True)
class StateSpec:
    """The convolutional and recurrent layers of one graph. A slot holds a sequence's state in all of them."""

    graph: str
    bytes_per_state: int
    draft_bytes: int = 0  # For the inputs of a step's draft nodes, however many slots there are.

    kind = "state"

    @property
    def name(self) -> str:
        """The name of its table of slots among the graph's inputs."""
        return f"{self.graph}{STATE_TABLE_SUFFIX}"

    @property
    def is_drafter(self) -> bool:
        return self.graph != "target"

    def page_bytes(self, page_size: int) -> int:
        """The pages of its pool are slots."""
        return self.bytes_per_state


CacheSpec = KVCacheSpec | StateSpec
