// The runtime and driver calls that can refuse, with an H100's limits.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <map>

namespace {

std::string last_error;
std::map<const void*, int> reserved_bytes;

cudaError_t outcome(const std::string& error) {
  last_error = error;
  return error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaFuncSetAttribute(const void* kernel, int attribute, int shared_bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  reserved_bytes[kernel] = shared_bytes;
  return outcome(shared_bytes > sim::kMaxSharedBytes ? "too much shared memory" : "");
}

// As if registers had room for 384 threads, or for one block.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads,
                                                          int shared_bytes) {
  *blocks =
      std::min((sim::kMaxSharedBytes + 1024) / (shared_bytes + 1024), std::max(1, 384 / threads));
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, int, int,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t sim::launch(const cudaLaunchConfig_t& config, const void* kernel,
                        const std::function<void()>& body) {
  const int blocks = config.gridDim.x, threads = config.blockDim.x;
  const int cluster = config.numAttrs > 1 ? config.attrs[1].val.clusterDim.x : 1;
  if (blocks < 1 || blocks % cluster || cluster > kMaxCluster || threads < 1 ||
      threads > kMaxThreads || threads % 32 ||
      config.dynamicSmemBytes > std::max(48 * 1024, reserved_bytes[kernel])) {
    return outcome("invalid configuration");
  }
  return outcome(run_grid(blocks, cluster, threads, config.dynamicSmemBytes, body));
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  bool valid = rank == 4 && data && uintptr_t(data) % 16 == 0 && box[0] == 64;
  map->data = static_cast<const char*>(data);
  for (int i = 0; i < 4; ++i) {
    map->sizes[i] = sizes[i], map->strides[i] = i ? strides[i - 1] : 2, map->box[i] = box[i];
    valid &= sizes[i] >= 1 && sizes[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256;
    valid &= steps[i] == 1 && (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

extern "C" [[gnu::visibility("default")]] int released_early(int back) {
  return sim::released_early(back);
}
