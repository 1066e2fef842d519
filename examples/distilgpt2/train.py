"""Fine-tunes distilgpt2 on the docstrings of Python's standard library, with Hugging Face's Trainer.

    pip install transformers accelerate
    tensortap run examples/distilgpt2/train.py

The script knows nothing of tensortap.
"""

import argparse
import collections
import inspect
import json
import statistics
import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--context", type=int, default=64)
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)

members = [item for module in (argparse, collections, inspect, json, statistics) for item in vars(module).values()]
texts = [item.__doc__ for item in members if inspect.isfunction(item) and item.__doc__]
tokens = [token for text in texts for token in (*tokenizer(text).input_ids, tokenizer.eos_token_id)]
blocks = [tokens[start : start + options.context] for start in range(0, len(tokens) - options.context, options.context)]
rows = [{"input_ids": block, "labels": block} for block in blocks]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows[4:], eval_dataset=rows[:4])
    trainer.train()
    held_out = trainer.evaluate()["eval_loss"]

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(json.dumps({"losses": losses, "held_out": held_out}))
