"""Fine-tune SmolLM2-135M with LoRA, in TRL's `SFTTrainer`. It needs the trl extra, and downloads 270 MB.

On a CPU the kernels are interpreted, so give it a tiny `--model` and a few `--steps` there.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

from coda_agent import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--out", default="adapter", help="where the adapter is saved")
arguments = parser.parse_args()

# The task is to say a number's digits backwards. Any data set of prompts and completions will do in its place.
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
rows = [
    {"prompt": f"{number} backwards is", "completion": "".join(f" {DIGITS[int(x)]}" for x in str(number)[::-1])}
    for number in range(100, 1000)
]
data = Dataset.from_list(rows).train_test_split(test_size=arguments.batch, seed=0)

set_seed(0)
gpu = torch.cuda.is_available()
settings = SFTConfig(
    arguments.out,
    max_steps=arguments.steps,
    per_device_train_batch_size=arguments.batch,
    per_device_eval_batch_size=arguments.batch,
    learning_rate=1e-3,
    bf16=gpu,
    use_cpu=not gpu,
    save_strategy="no",
    report_to="none",
)
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16 if gpu else torch.float32),
    settings,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=AutoTokenizer.from_pretrained(arguments.model),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
before = trainer.evaluate()

nn.fuse(trainer)  # the model's layers, its adapters, and the loss
trainer.train()
trainer.save_model()

after = nn.unfuse(trainer).evaluate()  # by TRL's and PEFT's own code, as the first was
assert after["eval_loss"] < before["eval_loss"]
for name in ("loss", "mean_token_accuracy"):
    print(f"On held-out numbers, {name} went from {before[f'eval_{name}']:.3f} to {after[f'eval_{name}']:.3f}.")
