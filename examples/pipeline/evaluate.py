"""Fails unless the model is good enough on new samples, and so keeps a bad one from being served."""

import argparse
import random

from model import SHARED, features, load, predict, sample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--at-least", type=float, required=True)
least = parser.parse_args().at_least
weights, rng = load(SHARED / "weights.json"), random.Random("held out")
samples = [sample(rng) for _ in range(500)]
accuracy = sum(round(predict(weights, features(x, y))) == label for x, y, label in samples) / len(samples)
print(f"accuracy {accuracy:.3f}")
raise SystemExit(0 if accuracy >= least else f"that is under {least}")
