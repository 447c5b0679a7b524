// The caller's tensors, as addresses and strides.
#pragma once

#include <cstdint>

#include "base/qualifiers.h"

namespace quire {

// A tensor of (pages, tokens, heads, values), with strides in bytes.
struct View {
  char* data;
  int64_t page_stride, token_stride, head_stride;

  QUIRE_DEVICE char* row(unsigned page, unsigned token, unsigned head) const {
    return data + page * page_stride + token * token_stride + head * head_stride;
  }

  // Whether each row starts `bytes` after the same row of `other`.
  bool continues(const View& other, int bytes) const {
    return data == other.data + bytes && page_stride == other.page_stride &&
           token_stride == other.token_stride && head_stride == other.head_stride;
  }
};

// An optional float32 for each request and head.
struct Factors {
  const float* data;
  int64_t request_stride, head_stride;

  QUIRE_DEVICE float at(int request, int head, float absent) const {
    return data ? data[request * request_stride + head * head_stride] : absent;
  }
};

struct BlockTable {
  const int* data;
  int64_t stride;
  int width;

  QUIRE_DEVICE const int* row(int request) const { return data + request * stride; }
};

// Of one token and head in a cache.
struct Place {
  int page, token, head;
};

// Keys and values that are not paged form a single page.
struct Cache {
  View k, v;
  View k_scales, v_scales;  // Of a block-scaled format.
  View k_fine;              // Of the skim format: the keys' low bits.
  View anchors;             // Of anchored keys: one row to a page and head.
  int pages, page_size;
};

}  // namespace quire
