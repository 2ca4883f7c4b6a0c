# An hour of the demo's model and task, at a gentler learning rate. Put it on demo, and a method on both.
model:
  reference_samples: null
  optimizer: {lr: 5.0e-6}
data: {val_size: 0}
trainer: {max_steps: -1, max_time: "00:01:00:00"}
samples: {every_n_steps: 10}
export: {every_n_steps: 10}
