"""Small training runs with Hostler's callbacks: `python callbacks.py lightning|trainer GATE`.

They print each step, and go slowly until the file GATE is there.
"""

import sys
import time
from pathlib import Path

import torch

EPOCHS, BATCHES = 4, 100


def step_done(step):
    print(f"\ndid step {step}")
    time.sleep(0 if Path(sys.argv[2]).exists() else 0.3)


def with_lightning():
    import lightning

    from hostler.job.lightning import HostlerCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            step_done(self.global_step + 1)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, data = HostlerCallback(), torch.utils.data.DataLoader(torch.randn(BATCHES, 8))
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, callbacks=[callback], logger=False, enable_progress_bar=False
    )
    trainer.fit(Model(), data, ckpt_path=callback.last_checkpoint)


def with_trainer():
    import transformers

    from hostler.job.transformers import HostlerCallback

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            step_done(state.global_step)

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (BATCHES, 8))]
    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=EPOCHS, per_device_train_batch_size=1, save_strategy="no", disable_tqdm=True
    )
    callback = HostlerCallback()
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Steps, callback])
    trainer.train(resume_from_checkpoint=callback.last_checkpoint)


{"lightning": with_lightning, "trainer": with_trainer}[sys.argv[1]]()
print("\ntraining is over")
