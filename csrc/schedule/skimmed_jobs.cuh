// Chooses the requests that a step skims, and gives them room. All of it is for a whole block.
#pragma once

#include "schedule/groups.cuh"

namespace quire {

QUIRE_DEVICE Phase phase_of(const PlanParams& params, const Job& job) {
  return job.rows.tokens <= params.layer.decode().tokens || !params.launches(kPrefill) ? kDecode
                                                                                       : kPrefill;
}

class SkimmedJobs {
 public:
  // Takes every request that gains. If they overfill the room, it gives up the shortest.
  QUIRE_DEVICE SkimmedJobs(const PlanParams& params, const Groups& groups, Exchange& exchange)
      : params_(params), layer_(params.layer), exchange_(exchange) {
    if (!layer_.skims) return;
    // First whether all fit. If not, a binary search for the lowest bar at which the rest do.
    for (int low = -1, bar = 0; bar_ - low > 1; bar = (low + bar_) / 2) {
      Tally floats(exchange), gains(exchange);
      in_rounds(params.requests, [&](int request, bool exists) {
        const Claim claim = exists ? claim_of(groups.own_job(request), bar) : Claim{};
        floats.add(claim.floats), gains.add(int64_t(claim.gain));
      });
      if (floats.total > layer_.skim_floats) {
        low = bar;
      } else {
        bar_ = bar;
        any_ =
            layer_.always_skims || gains.total > int64_t(cost::kSkimmingCycles) * params.sm_budget;
      }
    }
  }

  // A request's own job, with a mark if it is skimmed.
  QUIRE_DEVICE Job marked(Job job) const {
    if (any_) job.skimmed = claim_of(job, bar_).floats > 0;
    return job;
  }

  // Once the jobs are listed: replaces the marks with places, and numbers the tasks.
  QUIRE_DEVICE void settle(Job* jobs, Header& header) const {
    if (!any_) return;
    Tally room(exchange_);
    QUIRE_UNROLL
    for (int listed = 0; listed < kPhases; ++listed) {
      const Phase phase = listed ? kPrefill : kDecode;
      Tally tasks(exchange_);
      in_rounds(header.jobs[phase], [&](int place, bool exists) {
        Job& job = jobs[exists ? place : 0];
        int floats = 0, units = 0, own_tasks = 0;
        if (exists && job.skimmed) {
          const SkimLayout layout(layer_, phase, job);
          floats = int(layout.floats()), units = layout.units, own_tasks = layout.tasks();
        }
        const int64_t before = room.add(both(floats, units));
        const int first_task = int(tasks.add(own_tasks));
        if (!exists) return;
        if (floats) job.skimmed = layer_.first_pooled + layer_.pool_floats + int(upper(before));
        job.first_estimate = first_task, job.first_choice = lower(before);
      });
      header.estimates[phase] = int(tasks.total);
      jobs += header.jobs[phase];
    }
    header.choices = lower(room.total);
  }

 private:
  static constexpr int kRequestBits = 20;

  struct Claim {
    int64_t floats;  // 0 if the job is read whole.
    float gain;
  };

  QUIRE_DEVICE Claim claim_of(Job job, int bar) const {
    const Phase phase = phase_of(params_, job);
    if (!may_skim(job, phase) || priority(job) < bar) return {};
    job.skimmed = 1;
    const Claim claim = {SkimLayout(layer_, phase, job).floats(),
                         cost::skimming_gain(layer_, phase, job)};
    return (claim.gain > 0 || layer_.always_skims) && claim.floats <= layer_.skim_floats ? claim
                                                                                         : Claim{};
  }

  // A cached page must depend on no token after it. So decodes that lie on both sides of a place
  // where a prefix may be reused cannot share a choice, and are read whole.
  QUIRE_DEVICE bool may_skim(const Job& job, Phase phase) const {
    const int first = job.rows.first.position, tokens = job.rows.tokens;
    if (layer_.phases[phase].skim.threshold == 0 || tokens == 0 || first < job.keys.live.begin)
      return false;
    if (phase == kPrefill) return job.keys.live.begin == 0;
    return tokens <= layer_.decode().tokens &&
           layer_.reuse_keys.quotient(first) == layer_.reuse_keys.quotient(first + tokens - 1);
  }

  // The length's power of two, and among equals, the earlier request.
  static QUIRE_DEVICE int priority(const Job& job) {
    const int octave = (__float_as_uint(job.keys.live.size()) >> 23) - 127;
    return ((octave + 1) << kRequestBits) - 1 - job.rows.first.request;
  }

  const PlanParams& params_;
  const Layer& layer_;
  Exchange& exchange_;
  int bar_ = 32 << kRequestBits;  // Above any priority.
  bool any_ = false;
};

}  // namespace quire
