"""Compiles the mock driver under the names of all the libraries that it stands in for."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import onnxruntime

HEADERS = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "include")  # From two wheels of the dev group.
PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
SOURCE = Path(__file__).with_name("driver.c")
LIBRARIES = "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10", "libcudnn.so.9", "libcudnn.so"
ALIASES = {
    "cudaMalloc": "cuMemAlloc_v2",
    "cudaFree": "cuMemFree_v2",
    "cudaMemcpy": "cudaMemcpyAsync cuMemcpy",
    "cudaMemset": "cudaMemsetAsync",
    "cudaStreamSynchronize": "cudaDeviceSynchronize cuStreamSynchronize",
    "cudaMallocHost": "cudaHostAlloc",
    "cudaMemGetInfo": "cuMemGetInfo_v2",
    "cudaLaunchKernel": "__cudaLaunchKernel cudaLaunchCooperativeKernel",
    "cudaGetErrorString": "cudaGetErrorName cudnnGetErrorString",
    "mock_new": "__cudaRegisterFatBinary",
    "mock_zero": "cudaGetDevice cuDeviceGet",
    "mock_one": "cudaGetDeviceCount cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    "mock_version": "cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion",
    "mock_handle": """cuCtxGetCurrent cuDevicePrimaryCtxRetain cublasCreate_v2 cublasLtCreate
        cudnnCreate cudaEventCreate cudaEventCreateWithFlags cudaStreamCreate cudaStreamCreateWithFlags
        cudaStreamCreateWithPriority""",
    "mock_launch": """cublasGemmEx cublasGemmBatchedEx cublasGemmStridedBatchedEx cublasSgemm_v2 cublasSgemmBatched
        cublasSgemmStridedBatched cublasSgeam cudaMemcpy2DAsync cudaMemset2DAsync""",
    "mock_nothing": """__cudaRegisterFatBinaryEnd __cudaRegisterVar __cudaUnregisterFatBinary
        cuInit cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxSetCurrent cuDevicePrimaryCtxRelease_v2 cudaSetDevice
        cuTensorMapEncodeTiled cudaHostRegister cudaHostUnregister cudaEventDestroy cudaEventQuery
        cudaEventRecord cudaEventRecordWithFlags cudaEventSynchronize cudaStreamDestroy cudaStreamQuery
        cudaGraphDestroy cudaGraphExecDestroy
        cudaStreamWaitEvent cublasDestroy_v2 cublasLtDestroy cublasSetStream_v2 cublasSetMathMode
        cublasGetMathMode cudnnDestroy cudnnSetStream""",
}


def build(folder):
    """The environment in which a process finds the mock. Any other function that the provider calls aborts by name."""
    source, library = SOURCE.read_text(), folder / "libcuda.so.1"
    aliases = {name: body for body, names in ALIASES.items() for name in names.split()}
    called = re.findall(r" U (_*cu[A-Za-z]\w+)", subprocess.check_output(["nm", "-Du", PROVIDER], text=True))
    missing = {name for name in called if name not in aliases and f" {name}(" not in source.replace("*", " ")}
    source += "".join(f'__asm__(".globl {name}; .set {name}, {body}");\n' for name, body in aliases.items())
    source += "".join(f'void {name}(void) {{ mock_missing("{name}"); }}\n' for name in missing)
    command = ["gcc", "-shared", "-fPIC", f"-I{HEADERS}", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    for name in LIBRARIES:
        (folder / name).symlink_to(library)
    return os.environ | {"LD_PRELOAD": " ".join([library.name, *LIBRARIES]), "LD_LIBRARY_PATH": str(folder)}
