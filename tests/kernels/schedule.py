"""Lists the pieces that a plan's schedule deals, by arithmetic of its own."""

from dataclasses import dataclass

from vllm_plugin.runtime.schedule import read_schedule


@dataclass(frozen=True)
class Piece:
    request: int
    unit: int
    tiles: range
    slot: int | None  # None for a whole unit.


class Schedule:
    def __init__(self, plan):
        self.layer, self.spec = plan.launcher.layer, plan.spec
        self.records = read_schedule(plan.launcher, plan.step)
        vars(self).update(vars(self.records))

    def groups(self):
        """{(requests, first key, end of the keys)}"""
        return {
            (tuple(self.records.requests_of(job)), job.keys.live.begin, job.keys.live.end)
            for job in self.prefills
            if job.rows.grouped
        }

    def across(self, tiling):
        """The units of one token tile."""
        return self.spec.num_kv_heads * tiling.head_tiles * tiling.parts

    def units(self, tiling, job):
        return -(-job.rows.tokens // tiling.tokens) * self.across(tiling)

    def tiles(self, tiling, job, unit):
        """Those that hold a key which one of the unit's rows sees; one, if there is none."""
        (left, right), keys = self.spec.reach, job.keys.live.end
        position = keys - job.rows.tokens + unit // self.across(tiling) * tiling.tokens
        first = max(0, position - left) // tiling.keys
        last = min(keys - 1, position + tiling.tokens - 1 + right) // tiling.keys
        return range(first, max(first, last) + 1)

    def decode_pieces(self, run):
        tiling, slot = self.layer.decode, run.first_slot
        place, unit, tile = run.begin.place, run.begin.unit, run.begin.tile
        while (place, unit, tile) != (run.end.place, run.end.unit, run.end.tile):
            job = self.decodes[place]
            whole = self.tiles(tiling, job, unit)
            last = (place, unit) == (run.end.place, run.end.unit)
            tiles = whole[tile : run.end.tile if last else None]
            yield Piece(job.rows.first.request, unit, tiles, None if tiles == whole else slot)
            if last:
                return
            slot += tiles != whole
            unit, tile = unit + run.teams, 0
            if unit >= self.units(tiling, job):
                place, unit = place + 1, unit % run.teams

    def prefill_pieces(self, job):
        tiling, splits = self.layer.prefill, job.splits
        first_slot = tiling.first_slot + job.slots_before
        for unit in range(self.units(tiling, job)):
            whole = self.tiles(tiling, job, unit)
            for split in range(splits):
                tiles = whole[len(whole) * split // splits : len(whole) * (split + 1) // splits]
                slot = first_slot + unit * splits + split if splits > 1 else None
                yield Piece(job.rows.first.request, unit, tiles, slot)
