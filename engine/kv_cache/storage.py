"""The KV cache's memory, on the decoder's device. It is allocated once, and stays bound to the graph."""

from collections.abc import Sequence

from engine.kv_cache.config import CacheConfig, CacheTensor
from engine.kv_cache.manager import Copy
from engine.runtime.session import Binding, Session


class Storage:
    def __init__(self, session: Session, tensors: Sequence[CacheTensor], config: CacheConfig) -> None:
        self._session = session
        self.buffers = {}
        for tensor in tensors:
            shape = config.blocks[tensor.window] * tensor.shape[0], *tensor.shape[1:]
            self.buffers[tensor] = session.device.allocate(shape, tensor.dtype)

    def binding(self) -> Binding:
        binding = self._session.binding()
        for tensor, buffer in self.buffers.items():
            binding.input(tensor.name, buffer)
            if f"{tensor.name}.written" in self._session.outputs:
                binding.output(f"{tensor.name}.written", buffer)
        return binding

    def copy(self, copies: Sequence[Copy]) -> None:
        """Raises DeviceLost, since the scheduler counts on these blocks."""
        for window, source, target in copies:
            for tensor, buffer in self.buffers.items():
                if tensor.window == window:
                    rows = tensor.shape[0]
                    buffer.copy_rows(target * rows, source * rows, rows)
