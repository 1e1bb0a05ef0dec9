"""Train a small network on MNIST from a store: python tools/train_mnist.py mnist.npz

The archive holds `X`, a row of 784 pixels from 0 to 255 for each image, and the digits `y`.
The last seventh of the rows, which in MNIST's usual order is its test set, is held out.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import arraystore
from arraystore.torch import IterableDataset


def scaled(images: np.ndarray, digits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return images.astype(np.float32) / 255, digits.astype(np.int64)


def accuracy(model: nn.Module, batches: DataLoader) -> float:
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == digits for images, digits in batches])
    return right.float().mean().item()


def train(images: arraystore.Array, digits: arraystore.Array, epochs: int, workers: int) -> None:
    rows, split = np.arange(len(images)), len(images) * 6 // 7
    training = IterableDataset(
        images, digits, batch_size=128, shuffle=True, seed=0, indices=rows[:split], transform=scaled
    )
    held_out = IterableDataset(images, digits, batch_size=1000, indices=rows[split:], transform=scaled)
    batches = DataLoader(training, num_workers=workers, persistent_workers=workers > 0)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        click.echo(f"epoch {epoch + 1}: held-out accuracy {accuracy(model, DataLoader(held_out)):.2%}")


@click.command(help=__doc__)
@click.argument("archive", type=click.Path(exists=True, dir_okay=False))
@click.option("--epochs", default=3, type=click.IntRange(1), show_default=True)
@click.option("--workers", default=0, type=click.IntRange(0), show_default=True, help="DataLoader processes.")
def main(archive: str, epochs: int, workers: int) -> None:
    with tempfile.TemporaryDirectory() as folder, np.load(archive) as data:
        if not {"X", "y"} <= set(data):
            raise click.ClickException(f"the archive must hold X and y, but it holds {list(data)}")
        path = Path(folder, "mnist.arr")
        images = arraystore.save(path, data["X"], name="images", encoding="rows")
        digits = arraystore.save(path, data["y"], name="digits")
        train(images, digits, epochs, workers)


if __name__ == "__main__":
    main()
