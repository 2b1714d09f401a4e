"""Readers for the public data sets. Each returns inputs and string labels, with exact duplicates removed."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image


def files_by_class(folder: Path, suffix: str) -> tuple[list[Path], np.ndarray]:
    """The files of a folder that has one subfolder per class, and their classes."""
    paths = sorted(folder.glob(f"*/*{suffix}"))
    if not paths:
        raise SystemExit(f"Expected {folder}/CLASS/NAME{suffix}, found no such file. See docs/experiments.md.")
    return paths, np.array([path.parent.name for path in paths])


def first_copies(items: Sequence[str | bytes]) -> list[int]:
    """The index of the first copy of each item, so that no item lands on both sides of a split."""
    return sorted({item: index for index, item in reversed(list(enumerate(items)))}.values())


def read_images(folder: Path, suffix: str, size: tuple[int, int], mode: str = "L") -> tuple[np.ndarray, np.ndarray]:
    """Images resized to (width, height), grey ("L") or in colour ("RGB")."""
    paths, labels = files_by_class(folder, suffix)
    images = [cv2.resize(np.asarray(Image.open(p).convert(mode)), size, interpolation=cv2.INTER_AREA) for p in paths]
    kept = first_copies([image.tobytes() for image in images])
    return np.stack(images)[kept], labels[kept]


def read_silhouettes(folder: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Boolean masks of the shapes. The background is the colour that most of an image's border has."""
    paths, labels = files_by_class(folder, ".png")
    masks = [np.asarray(Image.open(path).convert("L")) > 127 for path in paths]
    masks = [~m if np.concatenate([m[0], m[-1], m[:, 0], m[:, -1]]).mean() > 0.9 else m for m in masks]
    kept = first_copies([mask.tobytes() for mask in masks])
    return [masks[index] for index in kept], labels[kept]


def read_articles(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The text of each article."""
    paths, labels = files_by_class(folder, ".txt")
    texts = [path.read_text(encoding="latin-1") for path in paths]
    kept = first_copies(texts)
    return np.array(texts, dtype=object)[kept], labels[kept]


def read_dna(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of one length as codes 0 to 3 for A, C, G, T; an ambiguity letter is NaN."""
    rows = [line.upper().split(",") for line in path.read_text().split("\n") if line.strip()]
    sequences = [row[2].strip() for row in rows]
    kept = first_copies(sequences)
    codes = np.array([["ACGT".find(letter) for letter in sequence] for sequence in sequences])
    return np.where(codes < 0, np.nan, codes)[kept], np.array([row[0] for row in rows])[kept]
