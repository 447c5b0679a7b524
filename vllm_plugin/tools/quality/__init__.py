"""`quire quality`: what each cache format costs a model.

transformers runs the model, and every layer writes a real cache and attends to it through Quire's
public functions. So one process compares all formats, with the kernels if there is a GPU.
"""

import argparse
from pathlib import Path

import torch

from ...catalog.variants import QUANTISED_FORMATS
from ..bench.command import at_least
from .report import render
from .scores import score
from .subject import Subject


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text to score (default: part of the Python Language Reference)",
    )
    add(
        "--length",
        type=at_least(2),
        action="append",
        metavar="N",
        help="tokens in a window, up to the model's limit; may be repeated (default: 4096)",
    )
    add(
        "--windows",
        type=at_least(1),
        default=4,
        metavar="N",
        help="the most windows to score (default: %(default)s)",
    )
    gpu = torch.cuda.is_available()  # PyTorch serves decodes one at a time.
    add(
        "--scored",
        type=at_least(1),
        default=1024 if gpu else 128,
        metavar="N",
        help="tokens scored at a window's end; the rest is its prompt (default here: %(default)s)",
    )
    add(
        "--questions",
        type=at_least(0),
        default=256 if gpu else 8,
        metavar="N",
        help="for each task (default here: %(default)s)",
    )
    add(
        "--cache",
        type=str.lower,
        action="append",
        choices=QUANTISED_FORMATS,
        help="only this format; may be repeated (default: all that fit the model)",
    )
    add(
        "--skim",
        type=at_least(0, float),
        action="append",
        metavar="X",
        help="a row for the skim cache with QUIRE_SKIM=X; may be repeated",
    )
    add("--block-size", type=int, default=64, metavar="N", help="tokens per page (default: 64)")
    add(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of the model (default: the checkpoint's); with float32, attention takes bfloat16",
    )
    add("--trust-remote-code", action="store_true", help="let the model run code of its own")
    add("--json", action="store_true", help="report as JSON")


def run(args: argparse.Namespace) -> int:
    subject = Subject(args)
    print(render(score(subject, subject.caches(), args), args.json))
    return 0
