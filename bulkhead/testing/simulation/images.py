"""Simulated images. A URL spells out an image's content and its place in the prompt."""

import json
from collections.abc import Iterable, Sequence
from random import Random

from bulkhead.messages.images import Image
from bulkhead.testing.simulation import model

MOST_TOKENS = 5
IMAGE_EVERY = 6
"""About one token in this many begins an image."""


def insert_images(rng: Random, tokens: list[int], most_tokens: int) -> tuple[list[int], list[str]]:
    """Replaces parts of a prompt by placeholders, and returns it with the images' URLs.

    The tokens decide where the images go. So prompts that shared a prefix still do, and only the
    content of an image may tell them apart.
    """
    tokens, urls, start = tokens.copy(), [], 0
    while start < len(tokens):
        kind, remainder = divmod(tokens[start], IMAGE_EVERY)
        end = start + 1 + kind % most_tokens
        if remainder or end > len(tokens) or max(tokens[start:end]) >= model.ORDINARY_TOKENS:
            start += 1
            continue
        is_tiled = end - start > 2 and kind % 2
        runs = [(start, start + 1), (start + 2, end)] if is_tiled else [(start, end)]
        for low, high in runs:
            tokens[low:high] = [model.PLACEHOLDER] * (high - low)
        scheme, content = rng.choice(["data", "http"]), int(rng.random() < 0.25)
        urls.append(f"{scheme}://{json.dumps([content, runs])}")
        start = end
    return tokens, urls


def decode(url: str, path: str = "") -> Image:
    content, runs = json.loads(url.partition("://")[2])
    return Image(path, bytes([content]), tuple(map(tuple, runs)))


def embedding(image: Image) -> int:
    """What the model reads for each of the image's placeholders. No token has this value."""
    return model.VOCAB_SIZE + image.digest[0]


def positions(image: Image) -> list[int]:
    return [position for run in image.runs for position in range(*run)]


def embedded(tokens: Sequence[int], urls: Iterable[str]) -> list[int]:
    """A prompt as the model reads it."""
    inputs = list(tokens)
    for image in map(decode, urls):
        for position in positions(image):
            inputs[position] = embedding(image)
    return inputs
