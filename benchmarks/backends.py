"""Checks and times the shipped models on the Keras backend that KERAS_BACKEND names.

    python benchmarks/backends.py --save=reference.npz
    KERAS_BACKEND=jax python benchmarks/backends.py --against=reference.npz

It needs only Keras, NumPy, pandas and that backend.
"""

import argparse
import functools
import timeit

import keras
import numpy as np

from keras_nodules import zoo


def build_sphere_patches(count: int) -> np.ndarray:
    """Returns `count` patches of noisy lung with a central sphere of 0 to 20 mm, so that the scores vary."""
    distance = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)
    tissue_fraction = np.clip(np.linspace(0, 10, count)[:, None, None, None] - distance + 0.5, 0, 1)
    return (-850 + 880 * tissue_fraction + np.random.default_rng(0).normal(0, 30, tissue_fraction.shape))[
        ..., None
    ].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", help="The .npz file to write the outputs to.")
    parser.add_argument("--against", help="Compare the outputs with those that --save wrote.")
    options = parser.parse_args()
    patches, outputs = build_sphere_patches(64), {}
    reference = dict(np.load(options.against)) if options.against else {}
    for name in zoo.names():
        predict = functools.partial(zoo.load(name).predict_on_batch, patches)
        result = predict()
        outputs[name] = result["diameter_mm"] if isinstance(result, dict) else result
        rate = len(patches) / min(timeit.repeat(predict, number=1))
        line = f"{keras.backend.backend():<11}{name:<18}{rate:7.0f} patches/s"
        if name in reference:
            line += f"   largest difference {np.abs(outputs[name] - reference[name]).max():.1e}"
        print(line, flush=True)
    if options.save:
        np.savez(options.save, **outputs)


if __name__ == "__main__":
    main()
