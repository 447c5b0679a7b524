// The Python module. It takes addresses, strides and sizes, and knows nothing of torch.
#include "host/binding.h"
#include "host/registry.h"
#include "schedule/cost.cuh"

using namespace quire;

namespace {

template <class Params>
Params for_layer(const Layer& layer) {
  Params params{};
  params.layer = layer;
  return params;
}

void bind_params(py::module_& m) {
  py::enum_<Phase>(m, "Phase", py::module_local())
      .value("prefill", kPrefill)
      .value("decode", kDecode);
  BIND_STRUCT(m, View, FIELD(page_stride), FIELD(token_stride), FIELD(head_stride));
  BIND_STRUCT(m, Factors, FIELD(request_stride), FIELD(head_stride));
  BIND_STRUCT(m, BlockTable, FIELD(data), FIELD(stride), FIELD(width));
  BIND_STRUCT(m, Tiling, FIELD(keys), FIELD(tokens), FIELD(head_tiles), FIELD(parts),
              FIELD(blocks_per_sm), FIELD(blocks), FIELD(paired), FIELD(dequantised_bytes),
              FIELD(first_slot), FIELD(slots));
  BIND_STRUCT(m, Cache, FIELD(k), FIELD(v), FIELD(k_scales), FIELD(v_scales), FIELD(k_fine),
              FIELD(anchors), FIELD(pages), FIELD(page_size));
  BIND_STRUCT(m, Layer, FIELD(heads), FIELD(kv_heads), FIELD(head_size), FIELD(head_size_v),
              FIELD(block_size), FIELD(left), FIELD(right), FIELD(fp16), FIELD(tma),
              FIELD(invariant), FIELD(shares), FIELD(dequantises), FIELD(first_pooled),
              FIELD(pool_floats), FIELD(skims), FIELD(always_skims), FIELD(reuse_keys),
              FIELD(skim_floats), FIELD(signature))
      .def(py::init())
      .def_property_readonly("prefill", &Layer::prefill)
      .def_property_readonly("decode", &Layer::decode)
      .def("add_phase",
           [](Layer& layer, int kernel, int device, int sm_count, bool long_queries,
              float threshold) {
             add_phase(Context(device, 0), layer, compiled_kernels().at(kernel), sm_count,
                       long_queries, threshold);
           })
      .def("lay_out",
           [](Layer& layer, int limit, int tokens, int keys) {
             lay_out_sums(layer, limit, keys), lay_out_skimming(layer, tokens, keys),
                 Schedule::lay_out(layer);
           })
      .def("could_share", &cost::could_share)
      .def("list_bytes", &Schedule::list_bytes);
  BIND_STRUCT(m, PlanParams, FIELD(header), FIELD(lists), FIELD(requests), FIELD(launched),
              FIELD(table), FIELD(cu_seqlens_q), FIELD(cu_seqlens_k), FIELD(seqused_k),
              FIELD(page_limit), FIELD(max_seqlen_q), FIELD(max_splits), FIELD(sm_budget),
              FIELD(key_counts))
      .def(py::init(&for_layer<PlanParams>));
  BIND_STRUCT(m, AttentionParams, FIELD(requests), FIELD(table), FIELD(tokens), FIELD(q),
              FIELD(q_v), FIELD(out), FIELD(cache), FIELD(softmax_scale), FIELD(softcap),
              FIELD(q_descale), FIELD(k_descale), FIELD(v_descale), FIELD(alibi_slopes),
              FIELD(float_sinks), FIELD(alibi_sqrt), FIELD(seed), FIELD(skim_counts))
      .def(py::init(&for_layer<AttentionParams>));
  BIND_STRUCT(m, WriteParams, FIELD(key), FIELD(value), FIELD(cache), FIELD(tokens),
              FIELD(kv_heads), FIELD(head_size), FIELD(head_size_v), FIELD(k_scale), FIELD(v_scale),
              FIELD(narrow_slots))
      .def(py::init());
}

// The layers of a step share their parameters, but for the tensors' addresses. Python asks for the
// names of those, and passes them in that order.
template <class Params>
struct Address {
  const char* name;
  void (*set)(Params&, uintptr_t);
};

#define ADDRESS(name, field) \
  {#name,                    \
   [](auto& p, uintptr_t address) { p.field = reinterpret_cast<decltype(p.field)>(address); }}

constexpr Address<AttentionParams> kCallAddresses[] = {
    ADDRESS(q, q.data),
    ADDRESS(q_v, q_v.data),
    ADDRESS(out, out.data),
    ADDRESS(k, cache.k.data),
    ADDRESS(v, cache.v.data),
    ADDRESS(k_scales, cache.k_scales.data),
    ADDRESS(v_scales, cache.v_scales.data),
    ADDRESS(k_fine, cache.k_fine.data),
    ADDRESS(anchors, cache.anchors.data),
    ADDRESS(block_table, table.data),
    ADDRESS(lse, lse),
    ADDRESS(sinks, sinks),
    ADDRESS(alibi_slopes, alibi_slopes.data),
    ADDRESS(key_ranges, key_ranges),
    ADDRESS(output_scale, output_scale),
    ADDRESS(q_descale, q_descale.data),
    ADDRESS(k_descale, k_descale.data),
    ADDRESS(v_descale, v_descale.data),
};

constexpr Address<WriteParams> kWriteAddresses[] = {
    ADDRESS(key, key.data),
    ADDRESS(value, value.data),
    ADDRESS(key_cache, cache.k.data),
    ADDRESS(value_cache, cache.v.data),
    ADDRESS(k_scales, cache.k_scales.data),
    ADDRESS(v_scales, cache.v_scales.data),
    ADDRESS(k_fine, cache.k_fine.data),
    ADDRESS(anchors, cache.anchors.data),
    ADDRESS(slot_mapping, slots),
    ADDRESS(k_scale, k_scale.data),
    ADDRESS(v_scale, v_scale.data),
    ADDRESS(page_limit, page_limit),
    ADDRESS(saturated, saturated),
};

template <class Params, size_t kCount>
py::tuple names_of(const Address<Params> (&table)[kCount]) {
  py::tuple names(kCount);
  for (size_t i = 0; i < kCount; ++i) names[i] = table[i].name;
  return names;
}

template <const auto& kTable>
using Addresses = std::array<uintptr_t, std::size(kTable)>;

template <const auto& kTable, class Params>
Params at_addresses(Params params, const Addresses<kTable>& addresses) {
  for (size_t i = 0; i < addresses.size(); ++i) kTable[i].set(params, addresses[i]);
  return params;
}

// `step` is what was planned with.
void attend_at(const Context& context, const AttentionParams& like,
               const Addresses<kCallAddresses>& addresses, const PlanParams& step, uintptr_t sums,
               const PhaseKernels& kernels) {
  AttentionParams params = at_addresses<kCallAddresses>(like, addresses);
  params.header = step.header, params.lists = step.lists, params.launched = step.launched;
  params.sums = reinterpret_cast<float*>(sums);
  params.summarise();
  attend(context, params, kernels);
}

void write_at(const Context& context, const WriteParams& like,
              const Addresses<kWriteAddresses>& addresses, const std::string& dtype,
              const std::string& format) {
  launch_write(context, at_addresses<kWriteAddresses>(like, addresses), dtype, format);
}

// A launcher as Python calls it: with the device and the stream last.
template <class Params, class... Extras>
auto on_stream(void (*launch)(const Context&, const Params&, Extras...)) {
  return [launch](Params& params, Extras... extras, int device, uintptr_t stream) {
    const Context context(device, stream);
    params.fault = context.fault_record();
    launch(context, params, extras...);
  };
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  bind_params(m);
  bind_schedule(m);
  m.attr("CUDA_VERSION") = CUDART_VERSION;
  m.attr("MAX_LENGTH") = kMaxLength;
  m.attr("HEADER_BYTES") = round_up(sizeof(Header), 128);
  m.attr("CALL_TENSORS") = names_of(kCallAddresses);
  m.attr("WRITE_TENSORS") = names_of(kWriteAddresses);
  m.def("has_code_for", &has_code_for);
  m.def("launch_count", &launch_count);
  m.def("plan", on_stream(&launch_plan));
  m.def("attend", on_stream(&attend_at));
  m.def("write", on_stream(&write_at));
  m.def("kernels", [] {
    py::list kernels;
    for (const Kernel& k : compiled_kernels()) {
      kernels.append(py::make_tuple(k.kind, k.tier, k.fields, k.dtypes, int(k.tiling.columns)));
    }
    return kernels;
  });
  m.def("take_fault", [](int device) -> py::object {
    const std::optional<FaultRecord> fault = take_fault(device);
    if (!fault) return py::none();
    return py::make_tuple(kFaultNames[int(fault->kind)], fault->request, fault->position,
                          fault->value);
  });
}
