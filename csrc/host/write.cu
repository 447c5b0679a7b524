// Launches the cache writer.
#include <stdexcept>

#include "cache/anchored_writer.cuh"
#include "formats/list.cuh"
#include "host/registry.h"

namespace quire {
namespace {

using namespace writer;

template <class T, class Format>
void launch_as(const Context& context, const WriteParams& params) {
  const auto launch = [&](auto kernel, int threads) {
    context.launch(kernel, {params.tokens, least(round_up(threads, 32), kMaxThreads), 0}, params);
  };
  const int keys = params.kv_heads * params.head_size / kValues<Format>;
  const int values = params.kv_heads * params.head_size_v / kValues<Format>;
  if constexpr (kAnchored<Format>) {
    launch(write_anchors<T>, keys);
    launch(write_anchored<T, Format>, KeyPart::threads(params) + values);
  } else {
    launch(write_cache<T, Format>, keys + values);
  }
}

template <class T, class... Formats>
void launch_from(const Context& context, const WriteParams& params, const std::string& format,
                 FormatList<Formats...>) {
  if (format == T::kName) return launch_as<T, Native>(context, params);
  if (((format == Formats::kName && (launch_as<T, Formats>(context, params), true)) || ...)) return;
  throw std::invalid_argument("no kernel writes " + format + " from " + T::kName);
}

}  // namespace

void launch_write(const Context& context, const WriteParams& params, const std::string& dtype,
                  const std::string& format) {
  if (dtype == Bf16::kName) return launch_from<Bf16>(context, params, format, QuantisedFormats{});
  if (dtype == Fp16::kName) return launch_from<Fp16>(context, params, format, QuantisedFormats{});
  throw std::invalid_argument("no kernel writes from " + dtype);
}

}  // namespace quire
