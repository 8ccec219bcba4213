"""Fine-tune two pretrained models by their libraries' usual scripts, as they are and with one line.

timm's ResNet-18 learns the bundled digits in a plain loop. MiniLM learns, through transformers'
`Trainer`, to tell the lines of two text files apart. Both are downloaded. It needs neonish
installed, with timm, transformers and accelerate.
"""

import argparse
import random
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def with_timm(backend):
    import timm
    import torch
    from torch.nn import functional

    table = np.loadtxt(resources.files("neonish.data") / "digits/digits.csv.gz", delimiter=",")
    pixels = torch.tensor(table[:, :64] / 16).float().view(-1, 1, 8, 8)
    x, held_x = functional.interpolate(pixels, 32).split(1300)
    y, held_y = torch.tensor(table[:, 64]).long().split(1300)
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1)
    if backend:
        model = torch.compile(model, backend=backend)  # the one line
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    pairs = torch.utils.data.TensorDataset(x, y)
    batches = torch.utils.data.DataLoader(pairs, 32, shuffle=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, 3 * len(batches))
    for _ in range(3):
        for images, labels in batches:
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return (model.eval()(held_x).argmax(1) == held_y).float().mean().item()


def with_trainer(backend, files):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    lines = [
        (line, label)
        for label, file in enumerate(files)
        for line in file.read_text(encoding="utf-8").splitlines()
    ]
    rows = [
        {**tokenizer(line, truncation=True, max_length=32, padding="max_length"), "label": label}
        for line, label in random.Random(0).sample(lines, 1500)
    ]
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER)
    if backend:
        model.compile(backend=backend)  # the one line
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            learning_rate=1e-4,
            per_device_train_batch_size=16,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows[500:])
        trainer.train()
        found = trainer.predict(rows[:500])
    return (found.predictions.argmax(1) == found.label_ids).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", type=Path, help="two files, with a sample on each line")
    args = parser.parse_args()
    for backend in ("neonish", None):
        accuracy = with_trainer(backend, args.texts) if args.texts else with_timm(backend)
        print(f"{backend or 'eager PyTorch'}: {accuracy:.1%} of the held-out samples", flush=True)


if __name__ == "__main__":
    main()
