"""What a model is given to read and asked. It is seeded, so every format gets the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

from .attention import Request

TEXT, AT_THE_END, EARLIER, COMMONEST = (
    "text",
    "password",
    "password asked earlier",
    "commonest word",
)

# Of the Python Language Reference, which Python ships for help().
_FIRST_TOPICS = "objects execmodel calls assignment comparisons import try types specialnames"
_NAMES = (
    "Alice Bruno Clara David Emma Frank Grace Henry Irene James Karen Louis Maria Nathan Olivia "
    "Peter Quentin Rachel Simon Tina Ursula Victor Wendy Xavier Yvonne Zack Arthur Betty Carlos "
    "Diana Edward Fiona"
)
_WORDS = (
    "tea rice fish milk bread soup cake corn beans cheese honey wine eggs nuts jam pasta apples "
    "bacon beef beer butter candy chicken coffee cookies cream grapes ham juice lamb onions pie "
    "pizza pork salad salmon steak sugar toast turkey"
)
_GAP = 200  # Tokens between a question and the prompt's end.
_REQUEST_ROOM = _GAP + 56
_TOKENS_FOR_A_NAME = 128  # The least of the context: passwords stay sparse, and counts clear.
_SHARES = (6, 1, 1, 1)  # Of a person's words.


@dataclass(frozen=True)
class Sample:
    context: list[int]
    requests: list[tuple[str, Request]]  # Each with its task.


def read_text(path: Path | None) -> str:
    if path is None:
        first = "\n".join(topics[name] for name in _FIRST_TOPICS.split())
        # Topics repeat each other, and a repeated paragraph would be copied, not predicted.
        rest = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
        return "\n\n".join([first, *(part for part in rest if part not in first)])
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error.reason}); save it as that") from error


@dataclass(frozen=True)
class Tasks:
    """For requests of up to `length` tokens, which the text must have."""

    start: list[int]  # The model's first token, if it has one.
    text: list[int]
    encode: Callable[[str], list[int]]
    length: int

    def windows(self, most: int, scored: int) -> Iterator[Sample]:
        """The last `scored` tokens of each are predicted by decodes."""
        step = self.length - len(self.start)
        for first in range(0, len(self.text) - step + 1, step)[:most]:
            window = self.start + self.text[first : first + step]
            prompt = max(0, self.length - 1 - scored)
            request = Request([], window[prompt:-1], window[prompt + 1 :])
            yield Sample(window[:prompt], [(TEXT, request)])

    def questions(self, count: int, block_size: int) -> Iterator[Sample]:
        """`count` of each task, or none if the length leaves no room for a context."""
        size = (self.length - _REQUEST_ROOM) // block_size * block_size
        names = _NAMES.split()
        at_once, draw = min(len(names), size // _TOKENS_FOR_A_NAME), Random(0)
        for done in range(0, count, at_once) if at_once > 0 else ():
            for task in (self._passwords, self._commonest):
                chosen = draw.sample(names, at_once)
                body, requests = task(draw, chosen, chosen[: count - done], size - len(self.start))
                yield Sample(self.start + body, requests)

    def _excerpt(self, draw: Random, size: int) -> list[int]:
        first = draw.randrange(len(self.text))
        return list(islice(cycle(self.text), first, first + size))

    def _passwords(
        self, draw: Random, names: list[str], asked: list[str], size: int
    ) -> tuple[list[int], list[tuple[str, Request]]]:
        """They lie anywhere in the text."""
        cues = {name: self.encode(f'\nThe password of {name} is "') for name in names}
        secrets = {name: self.encode(str(draw.randrange(10**5, 10**6))) for name in names}
        lines = [cues[name] + secrets[name] + self.encode('".\n') for name in names]
        body = self._excerpt(draw, size - sum(map(len, lines)))
        for line, at in zip(
            lines, sorted(draw.sample(range(len(body)), len(lines)))[::-1], strict=True
        ):
            body[at:at] = line
        requests, lead = [], self.encode('Answer: the password is "')
        for name in asked:
            question = self.encode(f"\nQuestion: what is the password of {name}?\n")
            question += self._excerpt(draw, _GAP - 1) + self.encode("\n")
            requests.append((AT_THE_END, self._ask(cues[name], [], secrets[name], size)))
            requests.append((EARLIER, self._ask(question, lead, secrets[name], size)))
        return body, requests

    def _commonest(
        self, draw: Random, names: list[str], asked: list[str], size: int
    ) -> tuple[list[int], list[tuple[str, Request]]]:
        """A log, in which each person has one word far oftener than others. No line shows which."""
        words = [self.encode(f" {word}") for word in _WORDS.split()]
        cues = {name: self.encode(f"\n{name} ordered") for name in names}
        menus = {name: draw.sample(words, len(_SHARES)) for name in names}
        lines = [
            cues[name] + word
            for name in names
            for word, share in zip(menus[name], _SHARES, strict=True)
            for _ in range(share)
        ]
        lines *= size // sum(map(len, lines))  # Whole rounds, so the counts are exact.
        draw.shuffle(lines)
        body = [token for line in lines for token in line]
        requests = []
        for name in asked:
            question = self.encode(f"\nWhat did {name} order most often?")
            requests.append((COMMONEST, self._ask(question, cues[name], menus[name][0], size)))
        return self._excerpt(draw, size - len(body)) + body, requests

    def _ask(self, prompt: list[int], lead: list[int], answer: list[int], size: int) -> Request:
        """The reply begins with `lead`, which is given."""
        request = Request(prompt, lead + answer[:-1], answer)
        if len(self.start) + size + len(prompt) + len(request.decodes) > self.length:
            raise ValueError("the tokenizer makes the questions too long; pass --questions 0")
        return request
