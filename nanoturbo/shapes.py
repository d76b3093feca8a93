"""The built-in data set "shapes": ten kinds of solid, ray-marched on demand."""

import colorsys
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoturbo.images import quantize_pixels

SHAPE_NAMES = ["ball", "cube", "can", "cone", "ring", "pyramid", "pill", "gem", "jack", "dumbbell"]

type Interval = tuple[float, float]


def compute_norm(*components: Tensor) -> Tensor:
    return reduce(torch.add, map(torch.square, components)).sqrt()


def compute_segment_distance(axial: Tensor, half_length: float, *radial: Tensor) -> Tensor:
    return compute_norm(F.softshrink(axial, half_length), *radial)


def compute_signed_distance(shape: str, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """A lower bound on the distance from (x, y, z) to the surface of `shape`; negative inside."""
    match shape:
        case "ball":
            return compute_norm(x, y, z) - 0.8
        case "cube":
            return compute_norm(*(F.softshrink(component, 0.53) for component in (x, y, z))) - 0.06
        case "can":
            return compute_norm((compute_norm(x, z) - 0.48).relu(), F.softshrink(y, 0.66)) - 0.06
        case "cone":
            return torch.maximum(0.91 * compute_norm(x, z) + 0.41 * (y - 1), -0.6 - y)
        case "ring":
            return compute_norm(compute_norm(x, y) - 0.66, z) - 0.28
        case "pyramid":
            return torch.maximum(0.88 * x.abs().maximum(z.abs()) + 0.47 * (y - 0.9), -0.45 - y)
        case "pill":
            return compute_segment_distance(x, 0.6, y, z) - 0.42
        case "gem":
            return 0.62 * (x.abs() + z.abs()) + 0.48 * y.abs() - 0.53
        case "jack":
            x_bar = compute_segment_distance(x, 0.8, y, z)
            y_bar = compute_segment_distance(y, 0.8, x, z)
            z_bar = compute_segment_distance(z, 0.8, x, y)
            return x_bar.minimum(y_bar).minimum(z_bar) - 0.22
        case _:  # dumbbell
            spheres = compute_norm(x.abs() - 0.66, y, z) - 0.42
            return torch.minimum(spheres, compute_segment_distance(x, 0.6, y, z) - 0.16)


def render_shapes(chunk: int, count: int = 100, size: int = 32) -> np.ndarray:
    """uint8 [count, size, size, 3] of class `chunk` % 10, with random color, pose and lighting.

    `chunk` is also the seed. Stored runs hold a hash of these pixels, so they must not change.
    """
    generator = torch.Generator().manual_seed(chunk)
    shape = SHAPE_NAMES[chunk % len(SHAPE_NAMES)]

    def sample_uniform(*intervals: Interval) -> Tensor:  # [count, len(intervals), 1]
        low, high = torch.tensor(intervals).T
        fractions = torch.rand(count, len(intervals), generator=generator)
        return (low + (high - low) * fractions)[..., None]

    def sample_color(saturation: Interval, value: Interval) -> Tensor:  # [count, 3, 1]
        hsv_colors = sample_uniform((0, 1), saturation, value)[..., 0].tolist()
        return torch.tensor([colorsys.hsv_to_rgb(*color) for color in hsv_colors])[..., None]

    def sample_rotation(axis: int, angle: Interval) -> Tensor:  # [count, 3, 3]
        skew_matrix = torch.linalg.cross(torch.eye(3), torch.eye(3)[axis].expand(3, 3))
        return torch.linalg.matrix_exp(sample_uniform(angle) * skew_matrix)

    def compute_distance(points: Tensor) -> Tensor:  # [count, 3, pixels] -> [count, 1, pixels]
        return compute_signed_distance(shape, *(pose @ points).split(1, 1))

    def march_rays(origins: Tensor, direction: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        """Each ray's minimum distance to the solid, and the point at which it occurs."""
        min_distance = torch.full((count, 1, size**2), 9.0)
        depth = torch.zeros_like(min_distance)
        closest_depth = torch.zeros_like(min_distance)
        for _ in range(step_count):
            distance = compute_distance(torch.addcmul(origins, depth, direction))
            closest_depth = torch.lerp(closest_depth, depth, (distance < min_distance).float())
            min_distance = min_distance.minimum(distance)
            depth += distance
        return min_distance, origins + closest_depth * direction

    pose = sample_rotation(1, (-0.8, 0.8)) @ sample_rotation(2, (-0.5, 0.5))
    right, up, back = sample_rotation(0, (-0.45, -0.45)).split(1, 2)  # the camera's axes
    light = F.normalize(sample_uniform((-1, 1), (0.9, 1.4), (0.1, 0.8)))
    row, column = torch.cartesian_prod(*[torch.linspace(-1, 1, size)] * 2).T
    origins = 1.25 * (column * right - (row + 0.08) * up + back)  # orthographic: one ray a pixel

    min_distance, surface = march_rays(origins, -back, 16)
    offsets = 0.03 * torch.eye(3)[..., None]
    differences = [compute_distance(surface + h) - compute_distance(surface - h) for h in offsets]
    normal = torch.cat(differences, 1)
    normal *= (normal.square().sum(1, keepdim=True) + 1e-12).rsqrt()
    diffuse = (normal * light).sum(1, keepdim=True).relu()
    specular = (normal * F.normalize(light + back)).sum(1, keepdim=True).relu()
    solid = sample_color((0.65, 1), (0.85, 1)) * (0.3 + 0.8 * diffuse) + 0.55 * specular**24

    ground_points = origins - back * (origins[:, 1:2] + 0.85) / back[:, 1:2]
    visibility = (march_rays(ground_points, light, 8)[0] / 0.25).clamp(0, 1)  # a soft shadow
    ground_color = sample_color((0.1, 0.45), (0.3, 0.95))
    ground = ground_color * (0.55 + 0.45 * visibility) * (0.92 + 0.12 * row)
    images = torch.lerp(solid, ground, (min_distance * size / 2.5).clamp(0, 1))  # antialiased
    return quantize_pixels(2 * images - 1).mT.reshape(count, size, size, 3).numpy()
