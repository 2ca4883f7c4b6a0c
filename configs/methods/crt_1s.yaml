# The paper's CRT (1s): Stage I for the whole run.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.RectificationController
      init_args: {epsilon: 0.0, delta: 0.0, tau: 0.0}
