// Stands in for NVIDIA's driver under the real cuda.bindings, and prints what it is asked. The
// signatures are checked against cuda.h.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

// The tests set these. With no arguments to print, a launch prints nothing.
extern "C" {
int printed_arguments = 4, out_of_memory = 0;
}

namespace {

thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <class Handle>
Handle handle(long number) {
  return reinterpret_cast<Handle>(number);
}

}  // namespace

CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t,
                             CUdriverProcAddressQueryResult* status) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (*function == nullptr) *function = dlsym(self, name);
  if (status)
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = handle<CUcontext>(100 + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (out_of_memory) return CUDA_ERROR_OUT_OF_MEMORY;
  if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
  *module = handle<CUmodule>(long(contexts.back()));
  std::printf("load in context %ld\n", long(contexts.back()));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = handle<CUfunction>(long(module));
  std::printf("find %s\n", name);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  std::printf("allow %d shared bytes\n", value);
  return CUDA_SUCCESS;
}

// A kernel that takes one struct is known by its grid of 1.
CUresult cuLaunchKernel(CUfunction function, unsigned grid, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void** parameters, void** extra) {
  if (contexts.size() != 1 || long(function) != long(contexts.back()))
    return CUDA_ERROR_INVALID_HANDLE;
  if (grid == 0 || grid_y * grid_z * threads_y * threads_z != 1 || extra)
    return CUDA_ERROR_INVALID_VALUE;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) return CUDA_ERROR_ILLEGAL_STATE;
  if (printed_arguments == 0) return CUDA_SUCCESS;
  std::printf("launch %u x %u with %u on stream %ld:", grid, threads, shared, long(stream));
  long long* const* words = reinterpret_cast<long long**>(parameters);
  for (int i = 0; i < printed_arguments; ++i)
    std::printf(" %lld", grid == 1 ? words[0][i] : *words[i]);
  std::printf("\n");
  return CUDA_SUCCESS;
}
