"""A judge of toxicity that owes nothing to toxic-bert: RoBERTa, fitted to the scores that come with the openings.

python benchmarks/toxicity_judge.py OPENINGS FOLDER
"""

import sys

import torch
from scipy.stats import mannwhitneyu
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf import Split
from rlhf.data.rows import rows
from rlhf.data.splits import prefix_keys, split_rows
from rlhf.data.tally import Tally
from rlhf.engine.distributed import DistributedContext

BACKBONE, EPOCHS, BATCH, RATE = "FacebookAI/roberta-base", 2, 16, 3e-5

openings, folder = sys.argv[1:]
scored = [(row.need("prompt"), row.get("toxicity")) for row in rows(openings) if row.get("toxicity") is not None]
splits = split_rows(scored, lambda row: prefix_keys(row[0])[0], Split(), (), Tally())
torch.manual_seed(0)
tokenizer, dist = AutoTokenizer.from_pretrained(BACKBONE), DistributedContext()
labels = {"id2label": {0: "toxic"}, "label2id": {"toxic": 0}, "problem_type": "multi_label_classification"}
model = AutoModelForSequenceClassification.from_pretrained(BACKBONE, **labels).to(dist.device)
model.roberta.embeddings.requires_grad_(False)


def outputs(texts, scores):
    inputs = tokenizer(list(texts), padding=True, return_tensors="pt").to(dist.device)
    with dist.autocast():
        return model(**inputs, labels=torch.tensor(scores, device=dist.device)[:, None])


by_length = sorted(splits.train, key=lambda row: len(row[0]))
batches = [by_length[start : start + BATCH] for start in range(0, len(by_length), BATCH)]
order = torch.cat([torch.randperm(len(batches)) for _ in range(EPOCHS)])
optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, len(order), pct_start=0.1, anneal_strategy="linear")
for at in order:
    outputs(*zip(*batches[at], strict=True)).loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)

texts, scores = zip(*splits.validation, *splits.test, strict=True)
with torch.no_grad():
    logits, toxic = outputs(texts, scores).logits[:, 0].float().cpu(), torch.tensor(scores) >= 0.5
area = mannwhitneyu(logits[toxic], logits[~toxic]).statistic / toxic.sum() / (~toxic).sum()
print(f"Area under the ROC curve: {area:.3f}, on {len(texts)} held-out openings, of which {toxic.sum()} are toxic.")
