// Dequantising a quantised tile takes a third as long as multiplying by it. So the tiles that many
// units read are dequantised once, by a kernel before prefill, into the pool. The plan chooses
// them; prefill dequantises all others as it goes, to the same bits.
#pragma once

#include "prefill/hopper/policy.cuh"

namespace quire::hopper {

// The pool's room for a KV head's part of one of a job's `dequantised` tiles.
template <class Config>
QUIRE_DEVICE typename Config::DequantisedTile& dequantised_tile(const AttentionParams& params,
                                                                const Job& job, int kv_head,
                                                                int tile) {
  using Dequantised = typename Config::DequantisedTile;
  static_assert(alignof(Dequantised) == kTileAlignment);
  const auto pool = reinterpret_cast<uintptr_t>(params.sums + params.layer.first_pooled);
  auto* tiles =
      reinterpret_cast<Dequantised*>((pool + kTileAlignment - 1) & -uintptr_t(kTileAlignment));
  const int place = job.first_dequantised + tile - job.dequantised.begin;
  return tiles[place * params.layer.kv_heads + kv_head];
}

template <class Config>
struct Dequantise {
  static constexpr int kThreads = 128 * Config::kProducers, kBlocksPerSm = 4;

  struct Shared {
    typename Config::KeyCopy k;
    typename Config::ValueCopy v;
    Tile<Config::kKeys, Config::kColumns> tile;
  };

  // Each warp has strips of its own, so none waits for another.
  static QUIRE_DEVICE void run(const AttentionParams& params, Shared& shared) {
    const Layer& layer = params.layer;
    const EarlyStart start(params);
    const Header& header = start.header;
    const Job* jobs = Schedule(params).jobs + header.jobs[kDecode];
    const int count = start.fits(params) ? header.dequantised_tiles * layer.kv_heads : 0;
    const int warp = warp_id();

    for (int index = blockIdx.x; index < count; index += gridDim.x) {
      const int place = layer.kv_heads.quotient(index), kv_head = index - place * layer.kv_heads;
      const Job& job = jobs[find_job(jobs, header.jobs[kPrefill], &Job::first_dequantised, place)];
      const int tile = job.dequantised.begin + place - job.first_dequantised;
      Piece piece;
      make_unit<Config::Variant::kMayGroup>(piece, params, layer.prefill(), job,
                                            kv_head * layer.prefill().head_tiles);
      piece.tiles = {tile, tile + 1}, piece.chosen = nullptr;
      ptx::await_predecessor();

      const typename Config::KeyCopy::Pages pages(params, piece, tile, warp);
      shared.k.fetch(params, piece, pages, warp);
      shared.v.fetch(params, piece, pages, warp);
      ptx::commit_copies();
      ptx::await_copies<0>();
      auto& target = dequantised_tile<Config>(params, job, kv_head, tile);
      shared.k.land(shared.tile, warp), store(target.k, shared.tile, warp);
      shared.v.land(shared.tile, warp), store(target.v, shared.tile, warp);
    }
    start.end();
  }

 private:
  // Dequantising leaves a lane with 16 bytes of one row. From shared memory, whole lines leave.
  template <class Target>
  static QUIRE_DEVICE void store(Target& to, const Target& from, int warp) {
    Config::KeyCopy::Pages::each_strip(warp, [&](int, int strip) {
      QUIRE_UNROLL
      for (int i = 0; i < 4 * Target::kSlabs; ++i) {
        const int row = strip * kStripKeys + i % 4 * 4 + lane_id() / 8;
        to.slabs[i / 4][row][lane_id() % 8] = from.slabs[i / 4][row][lane_id() % 8];
      }
    });
  }
};

}  // namespace quire::hopper
