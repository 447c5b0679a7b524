// Every cache format. One that is listed here can be written, and named in QUIRE_DTYPES.
#pragma once

#include "formats/anchored.cuh"
#include "formats/fp8.cuh"
#include "formats/nvfp4.cuh"
#include "formats/skim.cuh"

namespace quire {

template <class... Formats>
struct FormatList {};

using QuantisedFormats = FormatList<E4m3, E5m2, Nvfp4, Anchored, Skim>;

}  // namespace quire
