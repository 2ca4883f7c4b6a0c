# O1-Pruner (Luo et al., 2025), run online, at the lambda of the paper's rows.
model:
  loss: {dual_clip: null}
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.O1Pruner
      init_args: {accuracy_weight: 4.0}
