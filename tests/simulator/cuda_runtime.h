// As much of CUDA C++ and its runtime as csrc/ uses.
#pragma once

#include <math.h>

#include <bit>
#include <utility>

#include "machine.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __builtin_assume(...)
#define CUDART_VERSION 0

// clang-format off
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
// clang-format on

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float2int_rn(float value) { return lrintf(value); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }

inline void __syncwarp() { sim::sync_warp(); }
inline void __syncthreads() { sim::named_barrier(0, blockDim.x, true); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline bool __any_sync(unsigned, bool value) { return sim::ballot(value); }

template <class Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(value));
  bits = sim::shuffle(bits, lane % 32);
  memcpy(&value, &bits, sizeof(value));
  return value;
}

inline unsigned __ballot_sync(unsigned, bool value) { return sim::ballot(value); }

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <class Value>
Value __shfl_up_sync(unsigned mask, Value value, unsigned by) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < by ? 0 : by));
}

inline int __reduce_min_sync(unsigned, int value) { return sim::least_lane(value); }
inline bool __syncthreads_or(bool value) { return sim::any_thread(0, blockDim.x, value); }

inline int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }

inline void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }

inline int atomicCAS(int* at, int expected, int value) {
  return std::exchange(*at, *at == expected ? value : *at);
}

inline unsigned atomicInc(unsigned* at, unsigned last) {
  return std::exchange(*at, *at >= last ? 0 : *at + 1);
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidDeviceFunction,
  cudaErrorUnsupportedPtxVersion,
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaDriverEntryPointQueryResult { cudaDriverEntryPointSuccess };
enum {
  cudaEnableDefault,
  cudaHostAllocPortable,
  cudaHostAllocMapped,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension,
};

using cudaStream_t = void*;

struct cudaFuncAttributes {
  int ptxVersion = 90;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  int dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  int numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(void*) { return cudaSuccess; }

inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, int) {
  return *memory = new char[bytes], cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaFuncSetAttribute(const void* kernel, int attribute, int shared_bytes);
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel,
                                                          int threads, int shared_bytes);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int version,
                                             int flags, cudaDriverEntryPointQueryResult* found);

namespace sim {
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, const std::function<void()>&);
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  return sim::launch(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(params); });
}
