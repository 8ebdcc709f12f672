"""A tenant that goes through libcuda: `python cuda_tenant.py STEPS [MIB]`. A step takes 50 ms of the card."""

import ctypes
import os
import sys

cuda = ctypes.CDLL("libcuda.so.1")
device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
steps, mib = int(sys.argv[1]), int((sys.argv[2:] or [os.environ["HOSTLER_GPU_MEMORY_MIB"]])[0])
read, size = ctypes.create_string_buffer(4096), ctypes.c_size_t(4096)


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} answered {code}")


call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(mib << 20))
print("pid", os.getpid())
for _ in range(steps):
    call("cuMemcpyHtoD_v2", address, written := os.urandom(size.value), size)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", read, address, size)
    if read.raw != written:
        sys.exit("its GPU memory was changed")
print(f"{steps} steps, with its GPU memory intact")
