# A control: CRT's length reward with no guard.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.LengthOnly
