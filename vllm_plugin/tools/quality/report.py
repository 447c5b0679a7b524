"""Scores as tables or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from ..bench.output import table
from .scores import BASELINES, Difference, Score


def _points(difference: Difference | None) -> str:
    if difference is None:
        return "-"
    error = "" if difference.error is None else f" +- {100 * difference.error:.1f}"
    return f"{100 * difference.mean:+.1f}{error}"


def _text(scores: Sequence[Score]) -> str:
    header = ["Windows", "Cache", "Tokens held", "Perplexity", "Change", "KL divergence"]
    rows = [
        [
            f"{each.windows} x {each.length}",
            each.cache,
            f"{each.tokens_held:.2f}x",
            f"{each.perplexity:.3f}",
            f"{each.change:+.1%}",
            f"{each.divergence:.4f}",
            f"{each.prompt_keys_read:.1%}",
            f"{each.decode_keys_read:.1%}",
        ]
        for each in scores
    ]
    return table([*header, "Keys read: prompts", "decodes"], rows, 2)


def _tasks(scores: Sequence[Score]) -> str:
    names = dict.fromkeys((each.length, name) for each in scores for name in each.tasks)
    rows = [
        [
            f"{task.questions} x {length}",
            name,
            each.cache,
            f"{task.loss:.3f}",
            f"{task.right:.1%}",
            *(_points(task.right_against.get(baseline)) for baseline in BASELINES),
        ]
        for length, name in names
        for each in scores
        if each.length == length and (task := each.tasks[name])
    ]
    if not rows:
        return "No questions asked. They need 384 tokens or more, and a model with attention alone."
    header = ["Questions", "Task", "Cache", "Loss", "Right", *(f"vs {x}" for x in BASELINES)]
    return f"{table(header, rows, 3)}\nDifferences are in points, with one standard error."


def render(scores: Sequence[Score], as_json: bool) -> str:
    if as_json:
        return json.dumps([asdict(each) for each in scores], indent=2)
    return f"{_text(scores)}\n\n{_tasks(scores)}"
