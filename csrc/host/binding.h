// Gives Python the fields of a struct, by their names in C++.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/divisor.cuh"

namespace quire {

namespace py = pybind11;

// Python sets a pointer from a tensor's address.
template <class Struct, class Owner, class Field>
void bind_field(py::class_<Struct>& type, const char* name, Field Owner::* field) {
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

template <class Struct, class... Fields>
py::class_<Struct> bind_struct(py::module_& module, const char* name, Fields... fields) {
  py::class_<Struct> type(module, name, py::module_local());
  (bind_field(type, fields.first, fields.second), ...);
  return type;
}

// Binds a struct with these FIELDs. The result is its class, to which methods may be added.
#define BIND_STRUCT(module, Struct, ...)                     \
  [&] {                                                      \
    using Bound = Struct;                                    \
    return bind_struct<Bound>(module, #Struct, __VA_ARGS__); \
  }()
#define FIELD(name) std::pair(#name, &Bound::name)

void bind_schedule(py::module_& module);

}  // namespace quire
