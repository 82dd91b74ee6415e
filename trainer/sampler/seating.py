"""Choose which requests are decoded now. Each needs a row, a slot for its prompt, and pages for its tokens."""

from collections import deque

from trainer.sampler.rows import Row
from trainer.sampler.step import Shape, Stepper

HEADROOM = 128  # A waiting request is admitted only if every row could then add this many more tokens.


class Seating:
    def __init__(self, stepper: Stepper, room: Shape, waiting: deque[Row], burst: int, prefill_tokens: int) -> None:
        """`room` is the part of the stepper's size for which there is memory."""
        self.stepper, self.room, self.waiting = stepper, room, waiting
        self.burst, self.prefill_tokens = burst, prefill_tokens
        self.rows: list[Row] = []  # A row's *place* in this list is also its place in the cache.
        self.slots: dict[tuple[int, ...], int] = {}  # This maps each prompt in the cache to its slot.

    def arrange(self) -> list[Row]:
        """Return the rows of the next burst, with their keys in the cache and with room for the burst's tokens.

        When pages run short, the shortest row goes back to wait. It keeps its tokens, and their keys are recomputed
        when it returns. Drawing again in half precision could give other tokens, which would favour short completions.
        """
        rows, cache = self.rows, self.stepper.cache
        while cache.paged and self._pages(rows, self.burst) > cache.pages:
            self.waiting.appendleft(self._remove(min(range(len(rows)), key=lambda place: len(rows[place].ids))))
        seated = len(rows)
        if self.waiting and seated < self.room.rows:
            self._admit()
        cache.reserve([len(row.ids) + self.burst for row in rows])
        self._restore([place for place in range(seated, len(rows)) if rows[place].ids])
        return rows

    def remove_finished(self) -> list[Row]:
        return [self._remove(place) for place in reversed(range(len(self.rows))) if self.rows[place].finished]

    def _restore(self, places: list[int]) -> None:
        """Recompute the keys of the rows at these places. Sorting by slot lets neighbours share their prompt."""
        together: dict[int, Row] = {}
        tokens = 0
        for place in sorted(places, key=lambda place: self.rows[place].slot):
            row = self.rows[place]
            size = len(row.request.prompt) + len(row.ids)
            if together and tokens + size > self.prefill_tokens:
                self.stepper.restore(together)
                together, tokens = {}, 0
            together[place], tokens = row, tokens + size
        if together:
            self.stepper.restore(together)

    def _remove(self, place: int) -> Row:
        row, last = self.rows[place], self.rows.pop()
        if last is not row:  # The last row fills the gap, so that the rows stay side by side.
            self.stepper.cache.move_row(len(self.rows), place, len(last.ids))
            self.rows[place] = last
        return row

    def _admit(self) -> None:
        """Seat waiting rows in order while there is room, and prefill the prompts that are not yet in the cache."""
        rows, slots, stepper = self.rows, self.slots, self.stepper
        taken = {(row.slot, row.lane) for row in rows}
        free_slots = set(range(self.room.slots)) - {slot for slot, _ in taken}
        free_pages = stepper.cache.pages - self._pages(rows, self.burst + HEADROOM)
        new: dict[int, tuple[int, ...]] = {}  # These prompts, by slot, still need their prefill.
        while self.waiting and len(rows) < self.room.rows:
            row, prompt = self.waiting[0], self.waiting[0].request.prompt
            free_pages -= self._pages([row], self.burst + HEADROOM)
            if free_pages < 0 or (prompt not in slots and not free_slots):
                break
            if prompt not in slots:
                slot = min(free_slots)
                for evicted in [other for other, held in slots.items() if held == slot]:
                    del slots[evicted]
                if sum(map(len, new.values())) + len(prompt) > self.prefill_tokens:
                    stepper.prefill(new)
                    new = {}
                slots[prompt], new[slot] = slot, prompt
            row.slot = slots[prompt]
            row.lane = next(lane for lane in range(self.room.rows) if (row.slot, lane) not in taken)
            taken.add((row.slot, row.lane))
            free_slots.discard(row.slot)
            rows.append(self.waiting.popleft())
        stepper.prefill(new)

    def _pages(self, rows: list[Row], more: int) -> int:
        """Count the pages that the rows will hold after `more` tokens each."""
        most, page = self.room.tokens, self.stepper.cache.page_tokens
        return sum(-(-min(len(row.ids) + more, most) // page) for row in rows)
