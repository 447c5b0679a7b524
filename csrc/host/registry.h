// The kernels of this build: those that are always there, and the variants that configs/ lists.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "host/runtime.h"

namespace quire {

void launch_plan(const Context& context, const PlanParams& params);
void launch_choice(const Context& context, const AttentionParams& params, bool prompts);
void launch_merge(const Context& context, const AttentionParams& params);
void launch_write(const Context& context, const WriteParams& params, const std::string& dtype,
                  const std::string& format);

// A kernel that is compiled for every architecture of the build.
const void* probe_kernel();

// Once for each device, which must be the current one.
void prepare_common_kernels();

struct Kernel {
  Phase phase;
  std::string kind, tier;   // The kind names its config file.
  std::vector<int> fields;  // Its config line.
  std::string dtypes;       // Its entry of QUIRE_DTYPES.
  Tiling tiling;            // Only what depends on neither the layer nor the GPU.
  int threads, shared_bytes;
  const void* function;
  void (*launch)(const Context&, const AttentionParams&);

  // The kernels that work ahead for it. Without a function, it never needs that one.
  struct Preparation {
    int rows, threads, shared_bytes, blocks_per_sm;
    void (*function)(AttentionParams);
  } estimate, dequantise;
};

std::vector<Kernel>& compiled_kernels();

// Gives the layer the tiling of this kernel's phase. With a threshold of 0, the phase does not
// skim.
void add_phase(const Context& context, Layer& layer, const Kernel& kernel, int sm_count,
               bool long_queries, float threshold);

// For each phase, its place in `compiled_kernels`.
using PhaseKernels = std::array<int, kPhases>;

// Launches any estimates and their choice, the step's phases, and then the merge.
void attend(const Context& context, const AttentionParams& params, const PhaseKernels& kernels);

}  // namespace quire
