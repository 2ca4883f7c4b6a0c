# The demo's schedule for levels of effort. Put it on demo and methods/crt_effort.
model:
  group_size: 4
  val_samples: 1
  optimizer: {lr: 4.0e-5}
data: {batch_size: 6, val_size: 256}
trainer:
  max_steps: 14
  callbacks:
    - class_path: crt_lightning.callbacks.EffortLevels
      init_args:
        levels:  # so short a run cannot teach new words, so these are ones that the model already heeds
          - {name: low, mean_tokens: 20, marker: "\n\nAnswer in one short sentence."}
          - {name: medium, max_loss: 0.0, marker: "\n\nAnswer in two or three sentences."}
          - {name: high, length_ratio: 1.0, marker: "\n\nExplain your answer."}
        marker: "{level}"
        cold_start_steps: 0
        cold_start_rate: 1.0
    - class_path: crt_lightning.callbacks.Rehearsal
      init_args: {weight: 0.05}
export: {every_n_steps: null}
