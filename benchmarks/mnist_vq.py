"""Train the bundled `mnist` VQ prior, and the classifier of the `mnist` example.

    python benchmarks/mnist_vq.py mnist.h5 MODEL_DIRECTORY classifier.npz

The file holds `images` (70000, 28, 28) and `labels`. Rows from 60,000 on are only scored.
"""

import sys
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from diffusers import VQModel
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from zoapmc.numerics.autoregressive import Autoregressive
from zoapmc.numerics.categorical import initialize_weights
from zoapmc.samplers.discrete.learner import AdamOptimizer, compute_learning_rate
from zoapmc_priors.vq import AUTOENCODER_DIRECTORY, CODE_PRIOR_FILE, METADATA_FILE, VQMetadata

TRAINING_ROW_COUNT = 60_000


def read_mnist(path):
    """Return the images in [0, 1], as (n, 1, 28, 28), and the labels."""
    with h5py.File(path) as file:
        return torch.from_numpy(file["images"][:])[:, None] / 255, torch.from_numpy(file["labels"][:]).long()


def train_module(module, loss, updates, batch, learning_rate, rows=TRAINING_ROW_COUNT):
    """Train `module` on `loss`, a function of row indices."""
    learner = AdamOptimizer(module)
    for update in range(updates):
        learner.update(
            loss(torch.randint(rows, (batch,))), compute_learning_rate(learning_rate, update / updates)
        )
    return module.eval().requires_grad_(False)


def shift_randomly(images):
    """Return `images` shifted by up to one pixel along each axis."""
    return images.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))


def train_classifier(network, images, labels, updates):
    train_module(
        network,
        lambda rows: functional.cross_entropy(network(shift_randomly(images[rows])), labels[rows]),
        updates,
        128,
        5e-3,
    )
    accuracy = (network(images[TRAINING_ROW_COUNT:]).argmax(1) == labels[TRAINING_ROW_COUNT:]).float().mean()
    print(f"classifier: {accuracy:.2%} right on the test set")
    return network


def train_autoencoder(patches, updates=5000):
    """Train the VQ autoencoder. Its eight codes are fixed at the corners of a cube, so all stay in use."""
    model = VQModel(
        in_channels=49,
        out_channels=49,
        block_out_channels=(40,),
        norm_num_groups=4,
        num_vq_embeddings=8,
        sample_size=4,
        mid_block_add_attention=False,
    )
    model.quantize.embedding.weight.data = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)

    def compute_whitening(latents):
        """Return a whitening 1×1 convolution, which keeps a code's three bits balanced and uncorrelated."""
        vectors = latents.transpose(0, 1).flatten(1)
        matrix = torch.linalg.cholesky(vectors.cov() + 1e-6 * torch.eye(3)).inverse()
        return matrix[..., None, None], -matrix @ vectors.mean(1)

    def loss(rows):
        target = patches[rows]
        with torch.autocast("cpu", torch.bfloat16):
            latents = model.encode(target).latents.float()
        soft = functional.conv2d(latents, *compute_whitening(latents)).tanh()
        with torch.autocast("cpu", torch.bfloat16):
            reconstruction = model.decode(
                soft + (soft.sign() - soft).detach(), force_not_quantize=True
            ).sample.float()
        is_saturated = (reconstruction * target > 1) & (
            target.abs() > 0.98
        )  # decoding clamps, so this is no error
        return (reconstruction - target).masked_fill(is_saturated, 0).square().mean()

    train_module(model.to(memory_format=torch.channels_last), loss, updates, 64, 3e-3)
    matrix, shift = compute_whitening(model.encode(patches[:5000]).latents)
    layer, matrix = model.quant_conv, matrix[..., 0, 0]
    layer.weight.data, layer.bias.data = (
        (matrix @ layer.weight[..., 0, 0])[..., None, None],
        matrix @ layer.bias + shift,
    )
    return model


def main(data, output_directory, classifier):
    torch.manual_seed(0)
    images, labels = read_mnist(data)
    metadata = VQMetadata(
        description="Handwritten digits, as 4×4 codes", shape=(1, 28, 28), patch=7, width=320
    )
    patches = functional.pixel_unshuffle(2 * images - 1, metadata.patch).contiguous(
        memory_format=torch.channels_last
    )
    model = train_autoencoder(patches)
    error = (
        model(patches[TRAINING_ROW_COUNT:]).sample.clamp(-1, 1) - patches[TRAINING_ROW_COUNT:]
    ).square().mean() / 4
    print(f"autoencoder: {-10 * error.log10():.1f} dB on the test set")

    codes = torch.cat([model.quantize(model.encode(p).latents)[2][2] for p in patches.split(500)]).view(
        -1, 16
    )
    network = Autoregressive(16, 8, metadata.width)
    initialize_weights(network, torch.default_generator)
    train_module(
        network, lambda rows: network.compute_cross_entropy(codes[rows], None).mean(), 2000, 256, 4e-3
    )
    for name, part in {"training": codes[:TRAINING_ROW_COUNT], "test": codes[TRAINING_ROW_COUNT:]}.items():
        print(f"codes: {network.compute_cross_entropy(part, None).mean():.2f} nats on the {name} set")

    output_directory = Path(output_directory)
    model.to(memory_format=torch.contiguous_format).half().save_pretrained(
        output_directory / AUTOENCODER_DIRECTORY
    )
    save_file(network.half().state_dict(), output_directory / CODE_PRIOR_FILE)
    (output_directory / METADATA_FILE).write_text(metadata.model_dump_json(indent=2) + "\n")

    layers = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    weights = train_classifier(layers, images, labels, 10_000).half().parameters()
    np.savez(classifier, **dict(zip(("w1", "b1", "w2", "b2"), (w.numpy() for w in weights), strict=True)))
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
