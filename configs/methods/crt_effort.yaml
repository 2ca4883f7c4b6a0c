# One model with low, medium and high effort, each with a promise. Every problem is sampled at every level.
model:
  reference_samples: 0.5
  optimizer: {schedule: cosine}
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.EffortLevels
      init_args:
        levels:
          - {name: low, max_loss: 0.05}
          - {name: medium, max_loss: 0.0}
          - {name: high, length_ratio: 1.0}
        marker: "\n\nReasoning effort: {level}"
        cold_start_steps: 40
        cold_start_rate: 5.0
    - class_path: crt_lightning.callbacks.Rehearsal
      init_args: {weight: 0.05}
