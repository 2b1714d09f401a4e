"""Local descriptors of images and silhouettes, for the experiments in this folder."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d

ORIENTATIONS = 8


def oriented_gradients(image: np.ndarray, blur: float) -> np.ndarray:
    """Gradient magnitude shared between the two nearest orientations: (rows, columns, orientations)."""
    smooth = cv2.GaussianBlur(image.astype(np.float32) / 255, (0, 0), blur)
    magnitude, angle = cv2.cartToPolar(cv2.Scharr(smooth, -1, 1, 0) / 32, cv2.Scharr(smooth, -1, 0, 1) / 32)
    position = angle.ravel() * np.float32(ORIENTATIONS / (2 * np.pi))
    lower = position.astype(np.int32)
    upper_share = (position - lower.astype(np.float32)) * magnitude.ravel()
    first = np.arange(0, image.size * ORIENTATIONS, ORIENTATIONS)
    maps = np.zeros(image.size * ORIENTATIONS, np.float32)
    maps[first + lower % ORIENTATIONS] = magnitude.ravel() - upper_share
    maps[first + (lower + 1) % ORIENTATIONS] = upper_share
    return maps.reshape(*image.shape, ORIENTATIONS)


def root_sift(image: np.ndarray, width: int, step: int) -> np.ndarray:
    """Upright RootSIFT with 4 x 4 bins of `width` pixels, every `step` pixels: (rows, columns, 128) bytes."""
    tent = (1 - np.abs(np.arange(1 - width, width, dtype=np.float32)) / width) / width
    bins = cv2.sepFilter2D(oriented_gradients(image, blur=width / 8), -1, tent, tent)
    offsets = np.arange(4) * width - 3 * width // 2
    rows, columns = (np.clip(np.arange(step // 2, n, step)[:, None] + offsets, 0, n - 1) for n in image.shape)
    sift = bins.reshape(-1, ORIENTATIONS).take(rows[:, None, :, None] * image.shape[1] + columns[:, None], axis=0)
    sift = sift.reshape(len(rows), len(columns), -1)
    # The constant keeps flat patches near zero, where normalising would blow up their noise.
    sift /= sift.sum(axis=-1, keepdims=True) + 0.005
    return np.minimum(512 * np.sqrt(sift), 255).astype(np.uint8)


def dense_sift(images: np.ndarray, widths: tuple[int, ...], step: int) -> np.ndarray:
    """RootSIFT at several scales, those of one place in adjacent columns: (images, rows, columns, 128)."""
    grids = np.stack([np.stack([root_sift(image, width, step) for width in widths], axis=2) for image in images])
    return grids.reshape(*grids.shape[:2], -1, grids.shape[-1])


def normalised_patches(images: np.ndarray, side: int, floor: float) -> np.ndarray:
    """Every side x side patch less its mean, over its contrast plus `floor`: (images, rows, columns, side²)."""
    patches = sliding_window_view(images.astype(np.float32), (side, side), axis=(1, 2))
    patches = patches.reshape(*patches.shape[:3], -1)
    patches = patches - patches.mean(axis=-1, keepdims=True)
    return patches / (np.sqrt(np.einsum("...c,...c", patches, patches) / side**2)[..., None] + floor)


def outline(silhouette: np.ndarray, points: int, blur: float) -> np.ndarray:
    """The longest outer contour as `points` equally spaced complex numbers, smoothed over `blur` of them."""
    contours, _ = cv2.findContours(np.pad(silhouette, 1).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    path = max(contours, key=len)[:, 0] @ np.array([1, 1j])
    path = gaussian_filter1d(path, blur * len(path) / points, mode="wrap")
    arc = np.cumsum(np.abs(path - np.roll(path, 1)))
    return np.interp(np.arange(points) * arc[-1] / points, arc, path, period=arc[-1])


def curvature(polygon: np.ndarray, spans: tuple[int, ...] = (1,)) -> np.ndarray:
    """The angle at each vertex between its chords to the vertices `span` before and after: (vertices, spans)."""
    chords = [(np.roll(polygon, -span) - polygon, polygon - np.roll(polygon, span)) for span in spans]
    return np.stack([np.angle(after * before.conj()) for after, before in chords], axis=-1)
