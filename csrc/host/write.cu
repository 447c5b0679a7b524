// Launches the cache writer.
#include <stdexcept>

#include "cache/anchored_writer.cuh"
#include "host/registry.h"

namespace quire {
namespace {

using namespace writer;

template <class T, class Format>
void launch_as(const Context& context, const WriteParams& params) {
  const int groups = params.kv_heads * (params.head_size + params.head_size_v) / kValues<Format>;
  context.launch(write_cache<T, Format>,
                 {params.tokens, least(round_up(groups, 32), kMaxThreads), 0}, params);
}

template <class T>
void launch_anchored(const Context& context, const WriteParams& params) {
  const int keys = KeyPart::threads(params);
  const int values = round_up(params.kv_heads * params.head_size_v / kValues<Anchored>, 32);
  context.launch(write_anchors<T>, {params.tokens, least(keys, kMaxThreads), 0}, params);
  context.launch(write_anchored<T>, {params.tokens, least(keys + values, kMaxThreads), 0}, params);
}

template <class T>
void launch_from(const Context& context, const WriteParams& params, const std::string& format) {
  if (format == T::kName) return launch_as<T, Native>(context, params);
  if (format == E4m3::kName) return launch_as<T, E4m3>(context, params);
  if (format == E5m2::kName) return launch_as<T, E5m2>(context, params);
  if (format == Nvfp4::kName) return launch_as<T, Nvfp4>(context, params);
  if (format == Anchored::kName) return launch_anchored<T>(context, params);
  throw std::invalid_argument("no kernel writes " + format + " from " + T::kName);
}

}  // namespace

void launch_write(const Context& context, const WriteParams& params, const std::string& dtype,
                  const std::string& format) {
  if (dtype == Bf16::kName) return launch_from<Bf16>(context, params, format);
  if (dtype == Fp16::kName) return launch_from<Fp16>(context, params, format);
  throw std::invalid_argument("no kernel writes from " + dtype);
}

}  // namespace quire
