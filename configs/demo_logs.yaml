# The demo with no gold answers. Put it on demo and methods/crt_steady, and give --data.train_files.
# This model is split on many problems, so the vote is cool, and the batch larger and the rate lower than demo_steady's.
model:
  group_size: 4
  reference_samples: 2
  optimizer: {lr: 2.0e-5}
  grader:
    class_path: crt_lightning.grading.ReferenceVote
    init_args:
      grader:
        class_path: crt_lightning.grading.MathGrader
        init_args: {answer_format: last_number}
      votes: 3
      temperature: 0.2
      use_logged_reply: true
data: {batch_size: 16, val_size: 0}
trainer: {max_steps: 12}
export: {every_n_steps: null}
