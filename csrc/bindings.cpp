// The Python module. It takes addresses, strides and sizes, and knows nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/schedule.cuh"
#include "kernels.h"

namespace py = pybind11;
using namespace quire;

namespace {

// Python sets a pointer from a tensor's address.
template <class Struct, class Field>
void bind_field(py::class_<Struct>& type, const char* name, Field Struct::* field) {
  if constexpr (std::is_pointer_v<Field>) {
    type.def_property(name, nullptr, [field](Struct& self, uintptr_t address) {
      self.*field = reinterpret_cast<Field>(address);
    });
  } else if constexpr (std::is_same_v<Field, Divisor>) {
    type.def_property(
        name, [field](const Struct& self) { return int(self.*field); },
        [field](Struct& self, int value) { self.*field = Divisor(value); });
  } else {
    type.def_readwrite(name, field);
  }
}

#define FIELD(name) std::pair(#name, &S::name)

template <class Struct, class... Fields>
py::class_<Struct> bind_struct(py::module_& module, const char* name, Fields... fields) {
  py::class_<Struct> type(module, name, py::module_local());
  (bind_field(type, fields.first, fields.second), ...);
  return type;
}

template <class Params>
Params for_layer(const Layer& layer) {
  Params params{};
  params.layer = layer;
  return params;
}

void bind_params(py::module_& m) {
  bind_struct<View>(m, "View").def(
      py::init([](uintptr_t data, int64_t page, int64_t token, int64_t head) {
        return View{reinterpret_cast<char*>(data), page, token, head};
      }));
  bind_struct<Factors>(m, "Factors")
      .def(py::init([](uintptr_t data, int64_t request, int64_t head) {
        return Factors{reinterpret_cast<const float*>(data), request, head};
      }));
  {
    using S = Tiling;
    bind_struct<S>(m, "Tiling", FIELD(keys), FIELD(tokens), FIELD(head_tiles), FIELD(parts),
                   FIELD(blocks_per_sm), FIELD(blocks), FIELD(widened_bytes))
        .def(py::init());
  }
  {
    using S = Cache;
    bind_struct<S>(m, "Cache", FIELD(k), FIELD(v), FIELD(k_scales), FIELD(v_scales), FIELD(pages),
                   FIELD(page_size))
        .def(py::init());
  }
  {
    using S = Layer;
    bind_struct<S>(m, "Layer", FIELD(heads), FIELD(kv_heads), FIELD(head_size), FIELD(head_size_v),
                   FIELD(block_size), FIELD(left), FIELD(right), FIELD(fp16), FIELD(tma),
                   FIELD(invariant), FIELD(scratch_tiles), FIELD(prefill), FIELD(decode),
                   FIELD(signature))
        .def(py::init())
        .def("schedule_bytes", &Schedule::bytes)
        .def("partial_bytes", &partial_bytes);
  }
  {
    using S = PlanParams;
    bind_struct<S>(m, "PlanParams", FIELD(schedule), FIELD(cu_seqlens_q), FIELD(cu_seqlens_k),
                   FIELD(seqused_k), FIELD(requests), FIELD(max_seqlen_q), FIELD(max_splits),
                   FIELD(sm_budget))
        .def(py::init(&for_layer<S>));
  }
  {
    using S = AttentionParams;
    bind_struct<S>(m, "AttentionParams", FIELD(requests), FIELD(tokens), FIELD(q), FIELD(out),
                   FIELD(cache), FIELD(table_stride), FIELD(table_width), FIELD(softmax_scale),
                   FIELD(softcap), FIELD(q_descale), FIELD(k_descale), FIELD(v_descale),
                   FIELD(alibi_slopes), FIELD(float_sinks))
        .def(py::init(&for_layer<S>));
  }
  {
    using S = WriteParams;
    bind_struct<S>(m, "WriteParams", FIELD(key), FIELD(value), FIELD(cache), FIELD(slots),
                   FIELD(tokens), FIELD(kv_heads), FIELD(head_size), FIELD(head_size_v),
                   FIELD(k_scale), FIELD(v_scale))
        .def(py::init());
  }
}

// The layers of a step share their parameters, but for the tensors' addresses.
void attend_at(const Context& context, const AttentionParams& like,
               const std::array<uintptr_t, 15>& addresses, const std::vector<int>& kernels) {
  AttentionParams p = like;
  const uintptr_t* next = addresses.data();
  const auto set = [&](auto&... pointers) {
    ((pointers = reinterpret_cast<std::remove_reference_t<decltype(pointers)>>(*next++)), ...);
  };
  set(p.q.data, p.out.data, p.cache.k.data, p.cache.v.data);
  set(p.cache.k_scales.data, p.cache.v_scales.data, p.block_table, p.lse, p.sinks);
  set(p.alibi_slopes.data, p.q_descale.data, p.k_descale.data, p.v_descale.data);
  set(p.schedule, p.partials);
  attend(context, p, kernels);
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
  m.attr("CUDA_VERSION") = CUDART_VERSION;
  m.def("has_code_for", &has_code_for);
  m.def("launch_count", &launch_count);
  m.def("plan", on_stream(&launch_plan));
  m.def("attend", on_stream(&attend_at));
  m.def("write", on_stream(&launch_write));
  m.def("tiling", [](int kernel, const Layer& layer, int device, int sm_count) {
    return make_tiling(Context(device, 0), compiled_kernels().at(kernel), layer, sm_count);
  });
  m.def("kernels", [] {
    py::list kernels;
    for (const Kernel& k : compiled_kernels()) {
      kernels.append(py::make_tuple(k.prefill ? "prefill" : "decode", k.tier, k.fields, k.dtypes));
    }
    return kernels;
  });
  m.def("take_fault", [](int device) -> py::object {
    const std::optional<FaultRecord> fault = take_fault(device);
    if (!fault) return py::none();
    return py::make_tuple(int(fault->kind), fault->request, fault->position, fault->value);
  });
}
