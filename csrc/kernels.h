// The kernels of this build: three that are always there, and the variants that configs/ lists.
#pragma once

#include <string>
#include <vector>

#include "runtime.h"

namespace quire {

void launch_plan(const Context& context, const PlanParams& params);
void launch_merge(const Context& context, const AttentionParams& params);
void launch_write(const Context& context, const WriteParams& params, const std::string& dtype,
                  const std::string& format);

// A kernel that is compiled for every architecture of the build.
const void* probe_kernel();
const void* merge_kernel(bool fp16);

struct Kernel {
  bool prefill;
  std::string tier;
  std::vector<int> fields;  // Its config line.
  std::string dtypes;       // Its entry of QUIRE_DTYPES.
  int rows, keys, columns;  // Of its tile.
  int tile_cycles, widened_bytes;
  int threads, shared_bytes;
  const void* function;
  void (*launch)(const Context&, Grid, const AttentionParams&);
};

std::vector<Kernel>& compiled_kernels();

Tiling make_tiling(const Context& context, const Kernel& kernel, const Layer& layer, int sm_count);

// Launches the given kernels, then the merge.
void attend(const Context& context, const AttentionParams& params, const std::vector<int>& kernels);

}  // namespace quire
