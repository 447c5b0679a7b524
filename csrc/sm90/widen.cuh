// Widening a quantised tile takes a third as long as multiplying by it. So the tiles that many
// units read are widened once, by a kernel before prefill, into scratch memory. The plan chooses
// them; prefill widens all others as it goes, to the same bits.
#pragma once

#include "ptx/block.cuh"
#include "sm90/policy.cuh"

namespace quire::sm90 {

// The scratch for a KV head's part of one of a request's `widened` tiles.
template <class Config>
QUIRE_DEVICE typename Config::WidenedTile& widened_tile(const AttentionParams& params,
                                                        const Request& request, int kv_head,
                                                        int tile) {
  using Widened = typename Config::WidenedTile;
  static_assert(alignof(Widened) == kScratchAlignment);
  const auto start = reinterpret_cast<uintptr_t>(params.partials + partial_floats(params.layer));
  auto* scratch = reinterpret_cast<Widened*>((start + kScratchAlignment - 1) & -kScratchAlignment);
  const int place = request.first_widened + tile - request.widened.begin;
  return scratch[place * params.layer.kv_heads + kv_head];
}

template <class Config>
struct Widen {
  static constexpr int kThreads = 128 * Config::kProducers, kBlocksPerSm = 4;

  struct Shared {
    typename Config::KeyCopy k;
    typename Config::ValueCopy v;
  };
  static_assert(sizeof(Shared) <= 48 * 1024, "more would have to be reserved");

  // Each warp has strips of its own, so none waits for another.
  static QUIRE_DEVICE void run(const AttentionParams& params, Shared& shared) {
    const Layer& layer = params.layer;
    ptx::release_successor();
    ptx::forget_stale_reads();
    const Schedule schedule(params.schedule, layer);
    const Header header = *schedule.header;
    const Request* list = schedule.requests + header.decode_requests;
    const int count = schedule_fits(params, header) ? header.widened_tiles * layer.kv_heads : 0;
    const int warp = warp_id();

    for (int index = blockIdx.x; index < count; index += gridDim.x) {
      const int place = layer.kv_heads.quotient(index), kv_head = index - place * layer.kv_heads;
      const Request& request =
          list[find_request(list, header.prefill_requests, &Request::first_widened, place)];
      const int tile = request.widened.begin + place - request.first_widened;
      Piece piece = make_unit(params, layer.prefill, request, kv_head * layer.prefill.head_tiles);
      piece.tiles = {tile, tile + 1};
      ptx::await_predecessor();

      const typename Config::KeyCopy::Pages pages(params, piece, tile, warp);
      shared.k.fetch(params, piece, pages, warp);
      shared.v.fetch(params, piece, pages, warp);
      ptx::commit_copies();
      ptx::await_copies<0>();
      auto& target = widened_tile<Config>(params, request, kv_head, tile);
      shared.k.land(target.k, warp);
      shared.v.land(target.v, warp);
    }
    if (blockIdx.x == 0) ptx::await_predecessor();
  }
};

template <class Config>
__global__ void __launch_bounds__(Widen<Config>::kThreads, Widen<Config>::kBlocksPerSm)
    widen(const __grid_constant__ AttentionParams params) {
  Widen<Config>::run(params, ptx::shared_memory<typename Widen<Config>::Shared>());
}

}  // namespace quire::sm90
