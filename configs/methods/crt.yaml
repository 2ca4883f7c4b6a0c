# Constraint-Rectified Training, as in the paper.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.RectificationController
      init_args: {epsilon: 0.0, delta: 0.0, tau: 0.0}
    - class_path: crt_lightning.callbacks.StageSwitch
      init_args: {window: 20, at_latest: null, wait_for_accuracy: false}
    - class_path: crt_lightning.callbacks.FreezeLengthStats
      init_args: {min_deviation: 0.1}
