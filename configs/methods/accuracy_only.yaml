# A control: plain GRPO on correctness.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.AccuracyOnly
