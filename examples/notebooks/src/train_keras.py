"""Fits a small regression on the channel "train". It knows nothing of tensortap."""

import argparse
import os

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=8)
options = parser.parse_args()

keras.utils.set_random_seed(0)
table = np.loadtxt(f"{os.environ['SM_CHANNEL_TRAIN']}/curve.csv", np.float32, delimiter=",")
hidden = keras.layers.Dense(32, activation="tanh", name="hidden")
model = keras.Sequential([keras.Input((1,)), hidden, keras.layers.Dense(1, name="output")])
model.compile(keras.optimizers.Adam(0.02), "mse")
model.fit(table[:, :1], table[:, 1:], batch_size=32, epochs=options.epochs, validation_split=0.2, verbose=2)
model.save(f"{os.environ['SM_MODEL_DIR']}/model.keras")
