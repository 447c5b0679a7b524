// Describes a tensor to TMA.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "host/runtime.h"

namespace quire {

struct Extent {
  int columns, heads, tokens, pages;
};

inline auto find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, &found),
        "reach the driver");
  if (found != cudaDriverEntryPointSuccess)
    throw std::runtime_error("the driver is too old for TMA");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Boxes are 64 columns of 16-bit values, and land as the rows of one slab of a Tile.
inline CUtensorMap make_tensor_map(const View& view, Extent extent, int box_heads, int box_tokens) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(extent.columns), cuuint64_t(extent.heads),
                              cuuint64_t(extent.tokens), cuuint64_t(extent.pages)};
  cuuint64_t strides[] = {cuuint64_t(view.head_stride), cuuint64_t(view.token_stride),
                          cuuint64_t(view.page_stride)};
  for (int i = 0; i < 3; ++i) {
    if (sizes[i + 1] == 1) strides[i] = 2 * sizes[0];  // Never used, but checked.
  }
  const cuuint32_t box[] = {64, cuuint32_t(box_heads), cuuint32_t(box_tokens), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("Quire could not describe a tensor to TMA: driver error " +
                             std::to_string(status));
  }
  return map;
}

inline MappedParams with_maps(const AttentionParams& attention, Boxes boxes) {
  const Layer& layer = attention.layer;
  const Cache& cache = attention.cache;
  MappedParams params = {};
  params.attention = attention, params.boxes = boxes;
  if (boxes.tokens) {
    params.q = make_tensor_map(attention.q, {layer.head_size, layer.heads, attention.tokens, 1},
                               boxes.heads, boxes.tokens);
  }
  if (boxes.keys) {
    const auto map = [&](const View& view, int columns) {
      return make_tensor_map(view, {columns, layer.kv_heads, cache.page_size, cache.pages}, 1,
                             boxes.keys);
    };
    params.k = map(cache.k, boxes.k_columns), params.v = map(cache.v, boxes.v_columns);
  }
  return params;
}

}  // namespace quire
