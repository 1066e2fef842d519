"""Training loops that a library owns."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from truth import LOSS, STEPS, Net, batch, main


def _tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(
        GPT2Config(vocab_size=20, n_positions=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    )


def hugging_face(truth):
    """Trainer accumulates two micro-batches, clips, evaluates; then the model generates."""
    from transformers import Trainer, TrainingArguments

    model, losses = _tiny_gpt2(), []
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (4 * STEPS, 6))]

    class Noting(Trainer):
        def training_step(self, *args, **kwargs):
            losses.append(super().training_step(*args, **kwargs))
            step = self.state.global_step
            truth.put("loss_output_0", step, sum(losses[2 * step :]))
            truth.parameters(step, model, "GPT2LMHeadModel")
            return losses[-1]

        def log(self, *args, **kwargs):
            pass

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    trainer = Noting(model, TrainingArguments("out", max_grad_norm=0.01, **sizes, **quiet), train_dataset=rows)
    trainer.train()
    truth.put("loss_output_0", 0, torch.tensor(trainer.evaluate(rows[:4])["eval_loss"]), "EVAL")
    prompt = torch.tensor([[1, 2]])
    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, do_sample=True)
    for token, ids in enumerate([prompt, generated[:, 2:3], generated[:, 3:4]]):
        truth.put("transformer.wte_input_0", 1 + token, ids, "EVAL")


def lightning(truth):
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.criterion, self.validated = Net(), nn.CrossEntropyLoss(), 0

        def training_step(self, data, number):
            loss = self.criterion(self.net(data[0]), data[1])
            truth.put(LOSS, self.global_step, loss)
            truth.put("net.fc1_output_0", self.global_step, self.net.fc1.forward(data[0]))
            return loss

        def on_after_backward(self):
            truth.parameters(self.global_step, self, "Lit")

        def validation_step(self, data, number):
            truth.put(LOSS, self.validated, self.criterion(self.net(data[0]), data[1]), "EVAL")
            self.validated += 1

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=0.01, **quiet)
    trainer.fit(Lit(), DataLoader(TensorDataset(*batch(16)), 8), DataLoader(TensorDataset(*batch(16)), 8))


if __name__ == "__main__":
    main(globals())
