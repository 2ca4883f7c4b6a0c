# The race's schedule for levels of effort. Put it on tiny, race and methods/crt_effort.
trainer:
  max_steps: 650
  callbacks:
    - class_path: crt_lightning.callbacks.EffortLevels
      init_args:
        levels:  # the model knows no words, so each marker is one letter that it has never seen
          - {name: low, max_loss: 0.05, marker: L}
          - {name: medium, max_loss: 0.0, marker: M}
          - {name: high, length_ratio: 1.0, marker: H}
        marker: "{level}"
        cold_start_steps: 100
        cold_start_rate: 5.0
    - class_path: crt_lightning.callbacks.Rehearsal
      init_args: {weight: 0.05}
checkpoints: {every_n_steps: 50}
export: {every_n_steps: null}
