// Lets Python read a copy of a schedule, to print it or to test it.
#include "host/binding.h"
#include "schedule/schedule.cuh"
#include "schedule/skim.cuh"

namespace quire {
namespace {

py::dict read_schedule(const Layer& layer, uintptr_t header_address, uintptr_t lists,
                       int requests) {
  const Schedule schedule(layer, reinterpret_cast<char*>(header_address),
                          reinterpret_cast<char*>(lists));
  const Header& header = *schedule.header;
  if (header.signature != layer.signature || header.requests > requests) {
    throw std::invalid_argument("the workspace now holds a plan for another kind of call");
  }
  const auto first = [](const auto* list, int count) { return std::vector(list, list + count); };
  const int decodes = header.jobs[kDecode];
  return py::dict(py::arg("header") = Header(header),
                  py::arg("runs") = first(schedule.runs, decodes ? layer.decode().blocks : 0),
                  py::arg("slots") = first(schedule.slots, layer.slots),
                  py::arg("members") = first(schedule.members, header.member_tokens),
                  py::arg("decodes") = first(schedule.jobs, decodes),
                  py::arg("prefills") = first(schedule.jobs + decodes, header.jobs[kPrefill]));
}

// For each unit of a skimmed job: its tokens and heads, and where its list and its rows of
// estimates lie among the sums. A row comes with its token and head.
py::list skimmed_units(const Layer& layer, Phase phase, const Job& job) {
  const Tiling& tiling = layer.phases[phase];
  const SkimLayout layout(layer, phase, job);
  const int group = layer.heads / layer.kv_heads;
  py::list units;
  for (int unit = 0; unit < layout.units; ++unit) {
    const UnitDigits digits = UnitDigits::of(layer, tiling, unit);
    const Range tokens = tile_tokens<true>(tiling, job, digits.token_tile),
                own = layout.rows_of(digits.token_tile);
    const int first_head = digits.kv_head * group + digits.head_tile * tiling.heads;
    const int heads = least<int>(tiling.heads, (digits.kv_head + 1) * group - first_head);
    py::list rows;
    for (int row = own.begin; row < own.end; ++row) {
      const int head = row % tiling.heads;
      if (head >= heads) continue;
      rows.append(py::make_tuple(layout.token_in(row / tiling.heads, head), first_head + head,
                                 layout.estimates(unit % layout.across, row) - layout.first_strip));
    }
    units.append(py::make_tuple(Range{tokens.begin, least(tokens.end, job.rows.tokens)},
                                Range{first_head, first_head + heads}, layout.list(unit),
                                layout.list(unit) + layout.kListHeader, rows));
  }
  return units;
}

}  // namespace

void bind_schedule(py::module_& m) {
  BIND_STRUCT(m, Range, FIELD(begin), FIELD(end));
  BIND_STRUCT(m, Token, FIELD(request), FIELD(position), FIELD(sums), FIELD(parts));
  BIND_STRUCT(m, Rows, FIELD(first), FIELD(tokens), FIELD(listed))
      .def_property_readonly("grouped", &Rows::grouped);
  BIND_STRUCT(m, Span, FIELD(live));
  BIND_STRUCT(m, Job, FIELD(rows), FIELD(keys), FIELD(splits), FIELD(slots_before),
              FIELD(dequantised), FIELD(start), FIELD(skimmed));
  BIND_STRUCT(m, Cut, FIELD(place), FIELD(unit), FIELD(tile));
  BIND_STRUCT(m, Run, FIELD(begin), FIELD(end), FIELD(first_slot), FIELD(teams))
      .def_property_readonly("empty", [](const Run& run) { return run.begin.same_tile(run.end); });
  BIND_STRUCT(m, SplitUnit, FIELD(job), FIELD(unit), FIELD(slots));
  BIND_STRUCT(m, MemberToken, FIELD(token));
  BIND_STRUCT(m, Header, FIELD(prefill_blocks), FIELD(prefill_pieces))
      .def_property_readonly("prefill_slots", [](const Header& h) { return h.slots[kPrefill]; })
      .def_property_readonly("decode_slots", [](const Header& h) { return h.slots[kDecode]; });
  m.def("read_schedule", &read_schedule);
  m.def("skimmed_units", &skimmed_units);
}

}  // namespace quire
