"""Reads the plan kernel's schedule (csrc/common/schedule.cuh), and lists the pieces it deals."""

from ctypes import Structure, c_int, c_int64, sizeof
from dataclasses import dataclass


def _struct(*fields):
    typed = [(each, c_int) if isinstance(each, str) else each for each in fields]
    return type("Struct", (Structure,), {"_fields_": typed})


def _padding(words):
    return ("padding", c_int * words)


Request = _struct(
    *("index", "q_start", "q_len", "k_start", "kv_len", "splits", "first_slot"),
    *("widened_begin", "widened_end", "first_widened"),
    ("start", c_int64),
)
Cut = _struct("place", "unit", "tile")
Run = _struct(("request", Request), ("begin", Cut), ("end", Cut), "first_slot", "teams")
Share = _struct(("request", Request), "unit", "first_slot", "slots", _padding(1))
Header = _struct(
    *("signature", "requests", "tokens", "decode_requests", "decode_slots"),
    *("prefill_requests", "prefill_slots", "prefill_blocks", "widened_tiles"),
    *("prefill_pieces", "claimed"),
    _padding(1),
)


@dataclass(frozen=True)
class Piece:
    request: int
    unit: int
    tiles: range
    slot: int | None  # None for a whole unit.


class Schedule:
    def __init__(self, plan):
        self.layer, self.spec = plan.launcher.layer, plan.spec
        self.first_prefill_slot = 2 * self.layer.decode.blocks
        prefill_slots = 512 if self.spec.batch_invariant else self.layer.prefill.blocks
        self.slots = self.first_prefill_slot + prefill_slots
        layout = _struct(
            ("header", Header),
            ("runs", Run * self.layer.decode.blocks),
            ("shares", Share * self.slots),
            ("requests", Request * plan.batch.size),
        )
        assert sizeof(layout) == plan.launcher.schedule_bytes(plan.batch.size)
        whole = layout.from_buffer_copy(plan.schedule.cpu().numpy())
        self.header, self.runs, self.shares = whole.header, whole.runs, whole.shares
        listed = self.header.decode_requests
        self.decodes = whole.requests[:listed]
        self.prefills = whole.requests[listed : listed + self.header.prefill_requests]

    def across(self, tiling):
        """The units of one token tile."""
        return self.spec.num_kv_heads * tiling.head_tiles * tiling.parts

    def units(self, tiling, request):
        return -(-request.q_len // tiling.tokens) * self.across(tiling)

    def tiles(self, tiling, request, unit):
        """Those that hold a key which one of the unit's rows sees; one, if there is none."""
        left, right = self.spec.reach
        position = request.kv_len - request.q_len + unit // self.across(tiling) * tiling.tokens
        first = max(0, position - left) // tiling.keys
        last = min(request.kv_len - 1, position + tiling.tokens - 1 + right) // tiling.keys
        return range(first, max(first, last) + 1)

    def decode_pieces(self, run):
        tiling, slot = self.layer.decode, run.first_slot
        place, unit, tile = run.begin.place, run.begin.unit, run.begin.tile
        while (place, unit, tile) != (run.end.place, run.end.unit, run.end.tile):
            request = self.decodes[place]
            whole = self.tiles(tiling, request, unit)
            last = (place, unit) == (run.end.place, run.end.unit)
            tiles = whole[tile : run.end.tile if last else None]
            yield Piece(request.index, unit, tiles, None if tiles == whole else slot)
            if last:
                return
            slot += tiles != whole
            unit, tile = unit + run.teams, 0
            if unit >= self.units(tiling, request):
                place, unit = place + 1, unit % run.teams

    def prefill_pieces(self, request):
        tiling, splits = self.layer.prefill, request.splits
        for unit in range(self.units(tiling, request)):
            whole = self.tiles(tiling, request, unit)
            for split in range(splits):
                tiles = whole[len(whole) * split // splits : len(whole) * (split + 1) // splits]
                slot = request.first_slot + unit * splits + split if splits > 1 else None
                yield Piece(request.index, unit, tiles, slot)
