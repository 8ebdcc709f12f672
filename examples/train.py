"""Teaches a small network to tell three spirals apart. It knows nothing of Hostler but one variable."""

import argparse
import math
import os
import tempfile
from pathlib import Path

import torch
from torch import nn

ARMS = 3


def spirals(points: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(ARMS, (points,))
    radius = 0.1 + 0.9 * torch.rand(points)
    angle = 2 * math.pi * (labels / ARMS + 1.5 * radius) + 0.25 * torch.randn(points)
    return 3 * torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    points, labels = (tensor.to(device) for tensor in spirals(40_000))
    test_points, test_labels = (tensor.to(device) for tensor in spirals(5_000))
    model = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, ARMS))
    optimiser = torch.optim.Adam(model.to(device).parameters(), lr=1e-3)

    for epoch in range(1, epochs + 1):
        print(f"Epoch {epoch}/{epochs}")
        batches = torch.randperm(len(points)).split(64)
        total = 0.0
        for batch in batches:
            loss = nn.functional.cross_entropy(model(points[batch]), labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        print(f"  loss {total / len(batches):.4f}")

    accuracy = (model(test_points).argmax(dim=1) == test_labels).float().mean().item()
    saved = Path(os.environ.get("HOSTLER_CHECKPOINT_DIR") or tempfile.mkdtemp(), "spirals.pt")
    torch.save(model.state_dict(), saved)
    print(f"Test accuracy {accuracy:.1%}; the weights are in {saved}")


if __name__ == "__main__":
    main()
