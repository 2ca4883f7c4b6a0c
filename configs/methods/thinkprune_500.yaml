# ThinkPrune (Hou et al., 2025): plain GRPO on responses that are cut off at 500 tokens.
model:
  budget: 500
data:
  budget_prompt: Your whole response must fit in {budget} tokens.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.AccuracyOnly
