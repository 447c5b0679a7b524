// Short names for what the compiler is told about functions and loops.
#pragma once

#include <cuda_runtime.h>

#define QUIRE_DEVICE __device__ __forceinline__
#define QUIRE_ANYWHERE __host__ __device__ __forceinline__
#define QUIRE_UNROLL _Pragma("unroll")
