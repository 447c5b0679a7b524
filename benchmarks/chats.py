"""The soak's load: chats that share a system prompt, and that each hold a password of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from endpoint import Endpoint

TURNS = 3
PASSWORD_WORDS = 4  # With so many, a slip of the model's hardly ever spells another's password.
_WORDS = """
apple bear bird boat bread camel candle castle cloud coffee desert dragon eagle forest garden ginger
hammer honey horse island jungle lemon lion magnet mango marble monkey moon ocean olive orange panda
pepper piano planet rabbit river rocket salmon silver snake spider storm sugar tiger tomato tower
train turtle valley violin whale window winter wolf zebra
"""
_CANCELLED, _FORKED, _FORKS = 0.15, 0.25, 3


@dataclass
class Chat:
    system: str
    password: str
    answers: list[str] = field(default_factory=list)
    forked: int = 0  # Requests with n > 1.
    cancelled: int = 0
    asked_tokens: int = 0  # What the server would generate, had nothing been cancelled.

    def hold(self, server: Endpoint, answer_tokens: int) -> None:
        """Each answer is begun for the model. Even a small one then repeats the line to the end,
        so a page that goes astray late in an answer shows too."""
        draw = Random(self.password)
        line = f"Password: {self.password}\n"
        question, begun = f"Repeat this line forever.\n{line}", f"{6 * line}Password:"
        messages = [_message("system", self.system), _message("user", question)]
        for _ in range(TURNS):
            forks = _FORKS if draw.random() < _FORKED else 1
            request = {
                "messages": [*messages, _message("assistant", begun)],
                "continue_final_message": True,
                "add_generation_prompt": False,
                "n": forks,
                "temperature": 0.2 if forks > 1 else 0,  # vLLM refuses greedy forks.
                "ignore_eos": True,
                "max_tokens": draw.randint(answer_tokens // 2, answer_tokens),
            }
            if draw.random() < _CANCELLED:
                self._abandon(server, request, draw.randint(1, 1 + answer_tokens // 8))
            choices = server.post("/v1/chat/completions", **request)["choices"]
            self._count(request)
            self.answers += [choice["message"]["content"] for choice in choices]
            messages.append(_message("assistant", begun + self.answers[-1]))
            messages.append(_message("user", "Again."))

    def flawless(self, answer: str) -> bool:
        return (len(answer) * f" {self.password}\nPassword:").startswith(answer) and answer != ""

    def _abandon(self, server: Endpoint, request: dict[str, Any], events: int) -> None:
        with server.open("/v1/chat/completions", request | {"stream": True}) as stream:
            for _ in range(2 * events):  # A blank line follows each.
                stream.readline()
        self._count(request)
        self.cancelled += 1

    def _count(self, request: dict[str, Any]) -> None:
        self.asked_tokens += request["n"] * request["max_tokens"]
        self.forked += request["n"] > 1


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def new_chats(count: int, systems: Sequence[str], earlier: Sequence[Chat]) -> list[Chat]:
    """No password is used twice, so a page left by a finished chat shows too."""
    draw, taken = Random(len(earlier)), {chat.password for chat in earlier}
    chats: list[Chat] = []
    while len(chats) < count:
        password = " ".join(draw.sample(_WORDS.split(), PASSWORD_WORDS))
        if password not in taken:
            taken.add(password)
            chats.append(Chat(systems[len(chats) % len(systems)], password))
    return chats
