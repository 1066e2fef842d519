"""Trains a small Keras classifier on 8x8 images of digits. It knows nothing of tensortap."""

import argparse
import os

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--data", default=os.environ.get("SM_CHANNEL_TRAIN"), help="a folder that holds digits.npz")
args = parser.parse_args()

if args.data:
    digits = np.load(os.path.join(args.data, "digits.npz"))
else:
    from sklearn.datasets import load_digits

    digits = load_digits()
images, labels = (digits["data"] / 16).astype("float32"), digits["target"]

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input([64]),
        keras.layers.Dense(32, "relu", name="fc1"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(10, name="fc2"),
    ]
)
model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["acc"])
held_out = images[1500:], labels[1500:]
model.fit(images[:1500], labels[:1500], batch_size=50, epochs=args.epochs, validation_data=held_out, verbose=2)
if folder := os.environ.get("SM_MODEL_DIR"):
    model.save(os.path.join(folder, "model.keras"))
