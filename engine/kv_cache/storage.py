"""The KV cache's memory, on the decoder's device. It is allocated once, and stays bound to the graph."""

from collections.abc import Sequence

from engine.kv_cache.config import CacheConfig, CacheTensor
from engine.kv_cache.manager import Copy
from engine.runtime.memory import memory_on
from engine.runtime.session import Binding, Session


class Storage:
    def __init__(self, session: Session, tensors: Sequence[CacheTensor], config: CacheConfig) -> None:
        self._session, self._blocks, self._memory = session, config.blocks, memory_on(session.device)
        self._allocations = {t: self._memory.allocate(config.blocks[t.window] * t.block_bytes) for t in tensors}

    def binding(self) -> Binding:
        binding = self._session.binding()
        for tensor, allocation in self._allocations.items():
            shape = self._blocks[tensor.window] * tensor.shape[0], *tensor.shape[1:]
            binding.input_at(tensor.name, allocation.address, shape)
            if f"{tensor.name}.written" in self._session.outputs:
                binding.output_at(f"{tensor.name}.written", allocation.address, shape)
        return binding

    def copy(self, copies: Sequence[Copy]) -> None:
        """Raises DeviceLost, since the scheduler counts on these blocks."""
        for window, source, target in copies:
            for tensor, allocation in self._allocations.items():
                if tensor.window == window:
                    size = tensor.block_bytes
                    self._memory.move(allocation.address + target * size, allocation.address + source * size, size)
