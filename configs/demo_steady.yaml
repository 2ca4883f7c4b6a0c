# A short and steep schedule for crt_steady. Put it on demo and methods/crt_steady.
model:
  group_size: 4
  reference_samples: 2
  val_samples: 1
  optimizer: {lr: 5.0e-5}
data: {batch_size: 8, val_size: 256}
trainer: {max_steps: 28}
export: {every_n_steps: 14}
