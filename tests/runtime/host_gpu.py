"""A GPU made of NumPy. It computes what the mock driver only launches.

It follows the CUDA operators' contracts and their rounding, and replays a CUDA graph from the addresses, shapes and
host inputs that it had at its capture. `python -m tests.runtime.host_gpu MODEL PRECISION` prints the check's distance.
"""

import ctypes
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from engine import Options
from engine.layers.builder import MICROSOFT
from engine.loading.probes import distance
from engine.models.registry import open_family
from engine.runtime import session
from engine.runtime.devices import cuda
from engine.runtime.devices.cuda import CUDA
from engine.runtime.devices.cuda_driver import NO_MEMORY
from tests.support.decoders import probe_of
from tests.support.gpu import run_cuda_on_the_cpu
from tests.support.operators import attention


class Driver:
    cuda_version, total = 13000, 10**9

    def __init__(self):
        self.blocks = {}

    def name(self):
        return "NumPy"

    def version(self):
        return self.cuda_version

    def free_bytes(self):
        return self.total - sum(map(len, self.blocks.values()))

    def allocate(self, size):
        if size > self.free_bytes():
            raise OSError(NO_MEMORY, "out of memory")
        block = np.full(size, 0xFF, np.uint8)  # NaN in every float type.
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    copy = staticmethod(ctypes.memmove)


def wide(x):
    return x.astype(np.float32)


class MatMul(OpRun):
    def _run(self, a, b):
        return ((wide(a) @ wide(b)).astype(a.dtype),)


class SimplifiedLayerNormalization(OpRun):
    def _run(self, x, gain, epsilon, **_):
        return ((wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + epsilon) * gain).astype(x.dtype),)


class Contrib(OpRun):
    op_domain = MICROSOFT

    def _run(self, *inputs, **attributes):
        results = self.compute(*inputs, **attributes)
        return tuple(x.astype(inputs[0].dtype, copy=False) for x in results)[: len(self.output)]


class SkipSimplifiedLayerNormalization(Contrib):
    def compute(self, x, skip, gain, epsilon):
        (normed,) = SimplifiedLayerNormalization._run(self, total := x + skip, gain, epsilon)
        return normed, x, x, total


class FastGelu(Contrib):
    def compute(self, x):
        with np.errstate(over="ignore"):  # CUDA's stays in half precision throughout.
            return (x * (0.5 + 0.5 * np.tanh(x * (0.0356774081 * x * x + 0.7978845608))),)


class QuickGelu(Contrib):
    def compute(self, x, alpha):
        return (x * (0.5 + 0.5 * np.tanh(wide(x) * alpha / 2)).astype(x.dtype),)


class RotaryEmbedding(Contrib):
    def compute(self, x, rows, cos, sin, **_):
        a, b = np.split(x.reshape(*x.shape[:2], -1, 2 * cos.shape[1]), 2, axis=-1)
        cos, sin = cos[rows][:, :, None], sin[rows][:, :, None]
        return (np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape),)


class RMSNormRotary(Contrib):
    def compute(self, x, gain, rows, cos, sin, *, epsilon, rotary_embedding_dim, output_fp16):
        assert output_fp16 and rotary_embedding_dim == x.shape[-1] and gain.dtype == cos.dtype == np.float32
        (normed,) = SimplifiedLayerNormalization._run(self, wide(x), gain, epsilon)
        return RotaryEmbedding.compute(self, normed.reshape(*x.shape[:2], -1), rows, cos, sin)


class MatMulNBits(Contrib):
    weight = None

    def compute(self, x, codes, scales, zeros=None, *, K, N, bits, block_size, **_):
        def unpacked(bytes):
            return (np.stack([bytes & 15, bytes >> 4], -1) if bits == 4 else bytes).reshape(N, -1)

        if self.weight is None:
            scales = wide(scales).reshape(N, -1, 1)
            zeros = 2 ** (bits - 1) if zeros is None else unpacked(zeros)[:, : scales.shape[1], None]
            weight = (wide(unpacked(codes)).reshape(N, -1, block_size) - zeros) * scales
            self.weight = wide(weight.reshape(N, -1)[:, :K].astype(x.dtype))
        if x.shape[1] > 16 or x.dtype == np.float32 or K <= 256:
            return (wide(x) @ self.weight.T,)
        sums = np.zeros((x.shape[1], N, 256), x.dtype)  # For few rows, each of a warp's lanes has 8 sums in fp16.
        for start in range(0, K, 256):
            products = wide(x)[0, :, None, start : start + 256] * self.weight[:, start : start + 256]
            sums[..., : products.shape[-1]] = sums[..., : products.shape[-1]] + products
        return (wide(sums).sum(-1)[None],)


class PagedAttention(Contrib):
    def compute(self, q, k, v, keys, values, starts, past, table, *rest, scale, local_window_size, **_):
        slots, (most_queries, most_keys, least_longest), ends = rest[2], rest[-1], past + np.diff(starts)
        assert len(q) == len(k) == len(v) == len(slots) == starts[-1] and table.min() >= 0
        assert np.diff(starts).max() <= most_queries and ends.max() <= most_keys <= table.shape[1] * keys.shape[1]
        assert least_longest <= ends.max() or not past.any()  # It is only a hint, which a capture may ignore.
        for cache, new in ((keys, k), (values, v)):
            cache.reshape(-1, new.shape[1])[slots[slots >= 0]] = new[slots >= 0]
        results = []
        for n, end in enumerate(ends):
            behind = np.arange(past[n], end)[:, None] - np.arange(end)
            visible = (behind >= 0) & (behind < (local_window_size if local_window_size > 0 else end))
            held = (
                cache[table[n, : -(-end // cache.shape[1])]].reshape(-1, k.shape[1])[:end] for cache in (keys, values)
            )
            results.append(attention(q[starts[n] : starts[n + 1]], *held, keys.shape[-1], visible, scale))
        return np.concatenate(results), keys, values


OPERATORS = [MatMul, SimplifiedLayerNormalization, *Contrib.__subclasses__()]


class Binding:
    def __init__(self):
        self.inputs, self.outputs = {}, {}

    def bind_input(self, name, *place):
        self.inputs[name] = self._view(*place)

    def bind_output(self, name, *place):
        self.outputs[name] = self._view(*place)

    @staticmethod
    def _view(memory, device, dtype, shape, address):
        dtype = tensor_dtype_to_np_dtype(dtype)
        return np.ndarray(shape, dtype, (ctypes.c_byte * (int(np.prod(shape)) * dtype.itemsize)).from_address(address))


class InferenceSession:
    def __init__(self, graph):
        self.model, self.graphs, self.replays = onnx.load_from_string(graph.model), {}, 0
        for tensor in self.model.graph.initializer:
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                data = np.fromfile(
                    graph.folder / place["location"], np.uint8, int(place["length"]), offset=int(place["offset"])
                )
                tensor.raw_data, tensor.data_location = data.tobytes(), tensor.DEFAULT
        self.evaluator = ReferenceEvaluator(self.model, new_ops=OPERATORS)
        self.io_binding, self.get_providers = Binding, lambda: [CUDA.provider]
        self.get_inputs, self.get_outputs = (
            lambda ports=x: map(self._port, ports) for x in (self.model.graph.input, self.model.graph.output)
        )

    def run_with_iobinding(self, binding, options):
        inputs, outputs = binding.inputs, binding.outputs
        if options and (id := options.get_run_config_entry("gpu_graph_id")) != "-1":
            self.replays += id in self.graphs
            fixed = {name: x.copy() if name.startswith("bounds") else x for name, x in inputs.items()}
            thread, inputs, outputs = self.graphs.setdefault(id, (threading.current_thread(), fixed, dict(outputs)))
            assert thread is threading.current_thread()
        with np.errstate(invalid="ignore"):
            for array, result in zip(outputs.values(), self.evaluator.run(list(outputs), inputs), strict=True):
                assert array.shape == result.shape
                array[...] = result

    @staticmethod
    def _port(port):
        dtype = onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type)
        return SimpleNamespace(name=port.name, type=dtype, shape=())


def install(patch):
    """From now on a session with PagedAttention runs here. It returns the list of them."""

    def open_session(name, graph, *rest, real=session._open):
        if b"PagedAttention" not in graph.model:
            return real(name, graph, *rest)
        sessions.append(InferenceSession(graph))
        return sessions[-1]

    sessions = []
    patch(session, "_open", open_session)
    return sessions


def rounding(family):
    """How far an honest GPU lies from the check's reference."""
    candidate, probe = family.candidates("decoder", CUDA)[0], probe_of(family)
    candidate = replace(candidate, target=replace(candidate.target, graph_capture=False))
    return distance(*(probe.run(family.decoder(each), 2) for each in (candidate, family.reference(candidate))))


if __name__ == "__main__":
    cuda.Driver = Driver
    run_cuda_on_the_cpu(setattr)
    install(setattr)
    print(rounding(open_family(Options(sys.argv[1], precision=sys.argv[2]))))
