"""Train a VAE and a GAN on the bundled digits, eagerly and hybridized, with the same costs.

    python examples/generative.py [-b mkl] [--steps 1000]

Both draw noise inside the step, and the GAN's critic has a gradient penalty.
"""

import argparse

import numpy as np

import neonish
from neonish import autograd, ops
from neonish.backends import gen_backend
from neonish.data import load
from neonish.initializers import Constant
from neonish.layers import Affine
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import Tanh

PIXELS, LATENT, BATCH, EAGER_STEPS = 64, 8, 64, 10


def network(inputs, outputs):
    hidden = Affine(128, bias=Constant(0), activation=Tanh())
    return Model([hidden, Affine(outputs, bias=Constant(0))], (inputs,))


def vae():
    """A variational autoencoder (Kingma and Welling, 2014). Its cost is the negative ELBO."""
    encoder, decoder = network(PIXELS, 2 * LATENT), network(LATENT, PIXELS)
    trainer = neonish.Trainer([encoder, decoder], Adam(learning_rate=0.003))

    def step(x):
        with autograd.record():
            mean, log_var = ops.split(encoder(x), 2, axis=1)
            logits = decoder(mean + (log_var / 2).exp() * ops.randn(mean.shape))
            reconstruction = (ops.softplus(logits) - logits * x).sum(1)
            divergence = (mean**2 + log_var.exp() - log_var - 1).sum(1) / 2
            loss = (reconstruction + divergence).mean()
        loss.backward()
        trainer.step()
        return loss

    return step


def gan():
    """A Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017). It gives the distance."""
    generator, critic = network(LATENT, PIXELS), network(PIXELS, 1)
    train_generator = neonish.Trainer([generator], Adam(learning_rate=0.0005, beta_1=0.5))
    train_critic = neonish.Trainer([critic], Adam(learning_rate=0.003, beta_1=0.5))

    def generate(rows):
        return generator(ops.randn((rows, LATENT))).sigmoid()

    def step(x):
        fake = generate(len(x))
        between = fake + ops.rand((len(x), 1)) * (x - fake)
        between.attach_grad()
        with autograd.record():
            distance = critic(x).mean() - critic(fake).mean()
            (slope,) = autograd.gradients(critic(between).sum(), [between], create_graph=True)
            loss = 10 * ((slope.norm(axis=1) - 1) ** 2).mean() - distance
        loss.backward()
        train_critic.step()

        with autograd.record():
            loss = -critic(generate(len(x))).mean()
        loss.backward()
        train_generator.step()
        return distance

    return step


def costs(make_step, backend, steps, hybridized):
    be = gen_backend(backend, rng_seed=0, batch_size=BATCH)
    images = np.concatenate([x for x, _ in load("digits", validation=0).train]).reshape(-1, PIXELS)
    images = (images - images.min()) / np.ptp(images)
    step = neonish.hybridize(make_step()) if hybridized else make_step()
    rows = np.random.default_rng(0).integers(len(images), size=(steps, BATCH))
    return np.array([float(step(be.array(images[batch]))) for batch in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    for make_step in (vae, gan):
        compiled = costs(make_step, args.backend, args.steps, hybridized=True)
        eager = costs(make_step, args.backend, min(args.steps, EAGER_STEPS), hybridized=False)
        means = (f"{part.mean():.3f}" for part in np.array_split(compiled, min(args.steps, 5)))
        print(f"{make_step.__name__}: mean costs", *means)
        difference = np.abs(eager - compiled[: len(eager)]).max()
        print(f"  the first {len(eager)} differ from eager mode's by at most {difference:.1e}")


if __name__ == "__main__":
    main()
